#include "ir/text.h"

#include <gmock/gmock.h>

#include <bit>
#include <filesystem>
#include <fstream>
#include <limits>
#include <random>
#include <set>

#include "refusal.h"
#include "support/format.h"

namespace tilewire::ir {
namespace {

using ::testing::HasSubstr;

std::string corpus_file(const std::filesystem::path& name) {
  std::ifstream file(IR_TEXT_CORPUS / name);
  return {std::istreambuf_iterator<char>(file), {}};
}

std::vector<std::string> corpus() {
  const std::filesystem::directory_iterator folder(IR_TEXT_CORPUS);
  std::vector<std::string> texts;
  for (const auto& entry : std::set(begin(folder), end(folder))) {
    texts.push_back(corpus_file(entry.path()));
  }
  return texts;
}

/// The first line of `body` is line 3 of the text.
std::string kernel_around(const std::string& body) {
  return "tilewire-ir 1\nkernel k(%x: int32, %p: bool_) {\n" + body + "\nyield\n}\n";
}

/// What printing and parsing make of a kernel that holds one operation.
Kernel round_trip(OpCode code, const std::vector<Type>& results, const Attributes& attrs) {
  Kernel kernel;
  Cursor cursor = Cursor::at_end(*kernel.body);
  cursor.add(code, {}, results, attrs);
  cursor.add(OpCode::yield);
  return parse(to_text(kernel));
}

TEST(Text, PrintsWhatItParsed) {
  ASSERT_FALSE(corpus().empty());
  for (const std::string& text : corpus()) EXPECT_EQ(to_text(parse(text)), text);
}

TEST(Text, ReadsFactsHintsAndFrames) {
  const Kernel kernel = parse(corpus_file("matmul.ir"));
  EXPECT_EQ(kernel.facts[0], (ArrayFacts{true, 0b10, 0b01}));
  EXPECT_EQ(kernel.facts[2], ArrayFacts{});
  EXPECT_EQ(kernel.hints, (Hints{.occupancy = 2, .opt_level = 2}));
  EXPECT_EQ(kernel.body->terminator().location, nullptr);

  const Op& load = *all_ops(*kernel.body).at(6);
  EXPECT_EQ(load.result()->name, "x");
  EXPECT_EQ(load.attrs, (Attributes{{Attr::padding, Padding::zero}, {Attr::latency, 4}}));
  EXPECT_EQ(load.location->file, "helpers.py");
  EXPECT_EQ(load.location->end_column, 40);
  EXPECT_EQ(load.location->caller->line, 13);
}

TEST(Text, SpellsTypes) {
  Type tile = Type::tile(DType::float32, {2, 4});
  EXPECT_EQ(to_text(tile), "float32[2x4]");
  tile.layout = Layout{{4}, {1, 2}};
  EXPECT_EQ(to_text(tile), "float32[2x4]<registers=(4) threads=(1, 2)>");
  const Kernel kernel = parse(kernel_around("%t: " + to_text(tile) + " = undefined"));
  EXPECT_EQ(kernel.body->ops.front()->result()->type, tile);
}

TEST(Text, KeepsEveryBitOfANumber) {
  using Limits = std::numeric_limits<double>;
  std::vector<AttrValue> values{0.0, -0.0, 0.1, 1e22, 123456789012345678.0, Limits::max()};
  values.insert(values.end(), {Limits::denorm_min(), -Limits::infinity(), Limits::quiet_NaN()});
  values.insert(values.end(), {-Limits::quiet_NaN(), INT64_MIN, INT64_MAX});
  std::mt19937_64 random(1);
  for (int i = 0; i < 200; ++i) values.emplace_back(std::bit_cast<double>(random()));
  for (const AttrValue& value : values) {
    const DType dtype = std::holds_alternative<double>(value) ? DType::float64 : DType::int64;
    const Attributes attrs{{Attr::value, value}};
    const Kernel kernel = round_trip(OpCode::constant, {Type::scalar(dtype)}, attrs);
    EXPECT_EQ(kernel.body->ops.front()->attrs, attrs) << to_text(kernel);
  }
}

TEST(Text, KeepsAnyBytesAndPrintsOnlyValidUtf8) {
  std::string bytes;
  for (int byte = 0; byte < 256; ++byte) bytes += static_cast<char>(byte);
  bytes += "\xed\xa0\x80 \xc0\x80 \xf4\x90\x80\x80 \xe2\x82";  // a surrogate, too long, high, short
  const Kernel kernel = round_trip(OpCode::print, {}, {{Attr::text, AttrValue{bytes}}});
  EXPECT_EQ(kernel.body->ops.front()->attrs.text(Attr::text), bytes);
  for (const char c : to_text(kernel)) EXPECT_TRUE(c == '\n' || (c >= ' ' && c <= '~')) << int{c};
}

TEST(Text, NamesThatLookLikeLabelsStayApart) {
  const std::vector<std::string> names{"x", "x", "x.1", "", "0", "a\n}\"//", "else", "x"};
  Kernel kernel;
  for (const std::string& name : names) kernel.add_parameter(Type::scalar(DType::int32), name);
  Cursor::at_end(*kernel.body).add(OpCode::yield);
  const Kernel copy = parse(to_text(kernel));
  for (std::size_t i = 0; i < names.size(); ++i) EXPECT_EQ(copy.body->argument(i)->name, names[i]);
}

TEST(Text, PrintsAnOperandThatIsNotDefined) {
  Kernel kernel;
  Value stranger;
  Cursor::at_end(*kernel.body).add(OpCode::yield, {&stranger});
  EXPECT_THAT(to_text(kernel), HasSubstr("yield %<undefined>"));
}

TEST(Text, IgnoresCommentsBlankLinesAndCarriageReturns) {
  EXPECT_EQ(refusal(kernel_around("// note\r\n\r\n\t%y: int32 = neg %x  // note\r")), "accepted");
}

TEST(Text, NamesThePlaceAndCauseOfAnError) {
  const std::pair<std::string, std::string> cases[] = {
      {"%y: int32 = negate %x", "line 3, column 13: there is no operation named negate"},
      {"%y: int33 = neg %x", "line 3, column 5: there is no type named int33"},
      {"%y: int32 = neg %y", "line 3, column 17: %y is not defined yet"},
      {"%x: int32 = neg %x", "line 3, column 1: %x is defined twice"},
      {"%y: int32 = neg %x axis=1", "line 3, column 20: neg cannot take axis"},
      {"%y: int32 = block_id axis=1 axis=2", "line 3, column 29: block_id cannot take axis"},
      {"%y: bool_ = compare %x, %x compare=less", "expected one of ge, gt, le, lt, eq, ne"},
      {"%y: int64 = constant value=9223372036854775808", "column 28: this integer must be"},
      {"%y: float64 = constant value=1e999", "a float64 cannot hold"},
      {"%y: float64 = constant value=nan(0x1)", "not the bits of a NaN"},
      {"%y: int32[1048576x1048576x1048576x1048576] = iota", "a tile has at most"},
      {"%y: int32[4]#7 = iota", "#7 is not defined"},
      {"%y: int32[2]<offsets=(4)> = iota", "a shared tile has offsets"},
      {"%y: int32 = neg %x @9", "line 3, column 20: @9 is not defined"},
      {"print text=\"open", "line 3, column 12: this string does not end"},
      {R"(print text="\q")", "the escapes of a string are"},
      {"\n  %y: int64 = neg %x", "line 4, column 15: invalid IR: `neg`"},
  };
  for (const auto& [body, message] : cases) {
    EXPECT_THAT(refusal(kernel_around(body)), HasSubstr(message));
  }
  EXPECT_THAT(refusal(""), HasSubstr("found the end of the text"));
  EXPECT_THAT(refusal("tilewire-ir 2\n"), HasSubstr("this is version 2"));
  EXPECT_THAT(refusal(kernel_around("") + "@1 = \"f\" 1:0-1:0 in f from @1"),
              HasSubstr("@1 is not defined"));
}

TEST(Text, BoundsNesting) {
  std::string branches;
  std::string calls = "@0 = \"f\" 1:0-1:0 in f\n";
  for (int i = 0; i < 100'000; ++i) branches += "if %p {\n";
  for (int i = 0; i < 5000; ++i) calls += format("@{} = \"f\" 1:0-1:0 in f from @{}\n", i + 1, i);
  EXPECT_THAT(refusal(kernel_around(branches)), HasSubstr("regions nest at most"));
  EXPECT_THAT(refusal(kernel_around("") + calls), HasSubstr("calls nest at most"));
}

/// Most changes swap a whole token for another of the corpus, so that many reach the verifier.
void mutate(std::string& text, const std::string& donor, std::mt19937& random) {
  const auto token = [&](const std::string& source) {
    const std::size_t start = source.find_last_of(" \n=([<", random() % source.size()) + 1;
    return std::pair{start, source.find_first_of(" \n,:=)]>", start) - start};
  };
  const auto [start, length] = token(text);
  const auto [donor_start, donor_length] = token(donor);
  switch (random() % 8) {
    case 0: text[random() % text.size()] = static_cast<char>(random()); break;
    case 1: text.erase(start, random() % 40).push_back('\n'); break;
    case 2: text.insert(start, donor.substr(donor_start, random() % 80)); break;
    case 3: text.replace(start, length, op_table()[random() % op_table().size()].name); break;
    default: text.replace(start, length, donor.substr(donor_start, donor_length));
  }
}

TEST(Text, MutantsAreRefusedOrRoundTrip) {
  const std::vector<std::string> seeds = corpus();
  std::mt19937 random(7);
  int accepted = 0;
  int refused_by_verifier = 0;
  for (int i = 0; i < 6000; ++i) {
    const std::string& seed = seeds[random() % seeds.size()];
    std::string text = seed;
    do mutate(text, seed, random);
    while (random() % 4 == 0);
    const std::string outcome = refusal(text);
    if (outcome.find("invalid IR") != std::string::npos) ++refused_by_verifier;
    if (outcome != "accepted") continue;
    ++accepted;
    const std::string printed = to_text(parse(text));
    ASSERT_EQ(to_text(parse(printed)), printed) << text;
  }
  EXPECT_GT(accepted, 100);
  EXPECT_GT(refused_by_verifier, 30);
}

}  // namespace
}  // namespace tilewire::ir
