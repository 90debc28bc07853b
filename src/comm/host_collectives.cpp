#include "comm/host_collectives.h"

#include <algorithm>

#include "support/format.h"
#include "support/packing.h"

namespace tilewire::comm {
namespace {

/// What one PE contributes to a collective.
struct Report {
  std::string_view call;
  std::optional<ErrorKind> error;
  std::string_view text;  // the step's result, or the error's message

  [[nodiscard]] std::string encode() const { return pack(error, call) + std::string(text); }

  static Report decode(std::string_view bytes) {
    Unpacker fields(bytes);
    const auto error = fields.value<std::optional<ErrorKind>>();
    const std::string_view call = fields.text();
    return {call, error, fields.rest()};
  }
};

}  // namespace

std::vector<std::string> HostCollectives::run(const Team& team, const std::string& call,
                                              const std::function<std::string()>& step) const {
  std::string text;
  std::optional<ErrorKind> error_kind;
  try {
    if (step) text = step();
  } catch (const Error& error) {
    if (rendezvous_.failure()) throw;
    error_kind = error.kind();
    text = error.what();
  }
  const Members members = team.members();
  const std::string in_team = team.id == 0 ? "" : " in the team of " + members.describe();
  const std::vector<std::string> gathered =
      all_gather_(team, call + in_team, Report{call, error_kind, text}.encode());

  std::vector<Report> reports(gathered.size());
  std::ranges::transform(gathered, reports.begin(), Report::decode);
  for (int rank = 0; rank < members.size; ++rank) {
    if (reports[rank].call == call) continue;
    throw Error(
        ErrorKind::comm,
        format("The PEs disagree on a collective call{}: PE {} is at {}, but PE {} is at {}",
               in_team, team.pe, call, members[rank], reports[rank].call));
  }
  std::vector<std::string> results;
  for (int rank = 0; rank < members.size; ++rank) {
    const Report& report = reports[rank];
    if (report.error) {
      throw Error(*report.error, format("PE {}: {}: {}", members[rank], call, report.text));
    }
    results.emplace_back(report.text);
  }
  return results;
}

}  // namespace tilewire::comm
