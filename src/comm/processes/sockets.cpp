#include "comm/processes/sockets.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>

#include <algorithm>
#include <cerrno>
#include <cstddef>
#include <cstring>
#include <list>

#include "support/format.h"
#include "support/packing.h"
#include "sync/wait.h"

namespace tilewire::comm {
namespace {

constexpr int kRetryMilliseconds = 2;

[[noreturn]] void throw_system_error(const char* action) {
  throw Error(ErrorKind::comm, format("Cannot {} a socket to the job's other processes: {}", action,
                                      std::strerror(errno)));
}

Descriptor make_socket() {
  Descriptor made(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0));
  if (!made) throw_system_error("make");
  return made;
}

/// Calls `bind` or `connect` with the name at which `pe` listens.
template <class Call>
bool use_address(Call call, const Descriptor& socket, const Job& job, int pe) {
  const std::string name = format("tilewire/{}/{}/{}", geteuid(), pe, job.name);
  sockaddr_un address{.sun_family = AF_UNIX};
  const std::size_t length = name.copy(address.sun_path + 1, sizeof(address.sun_path) - 1);
  return call(socket.get(), reinterpret_cast<const sockaddr*>(&address),
              offsetof(sockaddr_un, sun_path) + 1 + length) == 0;
}

ucred peer_of(const Descriptor& socket) {
  ucred peer{};
  socklen_t size = sizeof(peer);
  if (getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0) {
    throw_system_error("examine");
  }
  return peer;
}

/// None before Linux 5.3, or for a process in another PID namespace.
Descriptor open_process([[maybe_unused]] pid_t process) {
#ifdef SYS_pidfd_open
  return Descriptor(static_cast<int>(syscall(SYS_pidfd_open, process, 0)));
#else
  return {};
#endif
}

/// A process that is stopped reads nothing, and must not hold its peers for ever.
void limit_sends(const Descriptor& socket, double seconds) {
  const timeval limit{.tv_sec = static_cast<time_t>(seconds) + 1};
  setsockopt(socket.get(), SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof(limit));
}

union DescriptorSpace {
  cmsghdr header;
  char bytes[CMSG_SPACE(sizeof(int))];
};

void send_packet(const Descriptor& socket, std::string bytes, int descriptor = -1) {
  iovec part{bytes.data(), bytes.size()};
  msghdr packet{.msg_iov = &part, .msg_iovlen = 1};
  DescriptorSpace space{};
  if (descriptor >= 0) {
    packet.msg_control = &space;
    packet.msg_controllen = sizeof(space.bytes);
    space.header = {CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
    std::memcpy(CMSG_DATA(&space.header), &descriptor, sizeof(int));
  }
  while (sendmsg(socket.get(), &packet, MSG_NOSIGNAL) < 0) {
    if (errno == EPIPE || errno == ECONNRESET) return;
    if (errno != EINTR) throw_system_error("write to");
  }
}

struct Packet {
  std::string bytes;  // empty at the end of the connection
  Descriptor descriptor;
};

std::optional<Packet> take_packet(const Descriptor& socket) {
  Packet taken{std::string(Sockets::kLongestMessage, 0)};
  iovec part{taken.bytes.data(), taken.bytes.size()};
  DescriptorSpace space{};
  msghdr packet{
      .msg_iov = &part, .msg_iovlen = 1, .msg_control = &space, .msg_controllen = sizeof(space)};
  ssize_t length = 0;
  // A peer that closes with unread messages resets the connection, ahead of its own last messages.
  do {
    length = recvmsg(socket.get(), &packet, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
  } while (length < 0 && (errno == EINTR || errno == ECONNRESET));
  if (length < 0 && errno == EAGAIN) return std::nullopt;
  taken.bytes.resize(std::max<ssize_t>(length, 0));
  if (length > 0 && packet.msg_controllen > 0 && space.header.cmsg_type == SCM_RIGHTS) {
    int number = -1;
    std::memcpy(&number, CMSG_DATA(&space.header), sizeof(int));
    taken.descriptor = Descriptor(number);
  }
  return taken;
}

/// Each PE calls those below it and is called by those above, and both ends say who they are.
class Handshake {
 public:
  struct Peer {
    Descriptor socket;
    std::string signature;
  };

  explicit Handshake(const Job& job) : job_(job), listener_(make_socket()) {
    if (!use_address(bind, listener_, job, job.pe)) {
      if (errno != EADDRINUSE) throw_system_error("name");
      throw Error(ErrorKind::comm,
                  format("Another process is PE {} of this job already. If this one only inherited "
                         "a launcher's variables, set TILEWIRE_LAUNCHER=none for it",
                         job.pe));
    }
    if (listen(listener_.get(), SOMAXCONN) != 0) throw_system_error("listen on");
    std::ranges::copy_if(job.neighbours, std::back_inserter(uncalled_),
                         [&](int pe) { return pe < job.pe; });
  }

  void advance() {
    std::erase_if(uncalled_, [&](int pe) { return call(pe); });
    std::vector<pollfd> events{{listener_.get(), POLLIN}};
    for (const Descriptor& socket : strangers_) events.push_back({socket.get(), POLLIN});
    if (poll(events.data(), events.size(), kRetryMilliseconds) <= 0) return;
    if (events[0].revents != 0) {
      Descriptor caller(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC));
      if (caller && peer_of(caller).uid == geteuid()) greet(std::move(caller));
    }
    std::erase_if(strangers_, [&](Descriptor& socket) { return receive_greeting(socket); });
  }

  [[nodiscard]] std::vector<int> absent() const {
    std::vector<int> pes = job_.neighbours;
    std::erase_if(pes, [&](int pe) { return pe == job_.pe || peers.contains(pe); });
    return pes;
  }

  std::map<int, Peer> peers;

 private:
  bool call(int pe) {
    Descriptor socket = make_socket();
    limit_sends(socket, job_.timeout_seconds);
    if (!use_address(connect, socket, job_, pe)) return false;
    if (const uid_t user = peer_of(socket).uid; user != geteuid()) {
      throw Error(ErrorKind::comm,
                  format("PE {}: a process of another user ({}) stands in the place of PE {}",
                         job_.pe, user, pe));
    }
    greet(std::move(socket));
    return true;
  }

  /// Every version must keep this form, so that it can refuse the others.
  void greet(Descriptor socket) {
    limit_sends(socket, job_.timeout_seconds);
    send_packet(socket, pack(std::int32_t{job_.pe}, job_.signature));
    strangers_.push_back(std::move(socket));
  }

  bool receive_greeting(Descriptor& socket) {
    const std::optional<Packet> packet = take_packet(socket);
    if (!packet) return false;
    if (packet->bytes.empty()) return true;
    Unpacker fields(packet->bytes);
    const int pe = fields.value<std::int32_t>();
    peers.try_emplace(pe, Peer{std::move(socket), std::string(fields.text())});
    return true;
  }

  const Job& job_;
  Descriptor listener_;
  std::vector<int> uncalled_;
  std::list<Descriptor> strangers_;
};

}  // namespace

Sockets::Sockets(const Job& job, const sync::InterruptPoll& poll) {
  Handshake handshake(job);
  const auto since = sync::Clock::now();
  // Signatures are compared last, so that every PE learns of a difference.
  while (!handshake.absent().empty() && !sync::has_timed_out(since, job.timeout_seconds)) {
    handshake.advance();
    if (poll) poll();
  }
  for (auto& [pe, peer] : handshake.peers) {
    require_same_signature(job, pe, peer.signature);
    Descriptor process = open_process(peer_of(peer.socket).pid);
    connections_[pe] = {std::move(peer.socket), std::move(process)};
  }
  if (const std::vector<int> absent = handshake.absent(); !absent.empty()) {
    throw_timeout(job, sync::describe_pes(absent) + " to start");
  }
}

// An empty packet could not be told from the end of the connection.
void Sockets::send(int pe, std::string_view bytes, const Descriptor& descriptor) const {
  send_packet(connections_.at(pe).socket, pack(bytes), descriptor.get());
}

void Sockets::receive(std::chrono::microseconds timeout,
                      const std::function<void(Message)>& deliver,
                      const std::function<void(int)>& lost) {
  std::vector<pollfd> events;
  for (const auto& [pe, connection] : connections_) {
    for (const Descriptor* watched : {&connection.socket, &connection.process}) {
      events.push_back({connection.lost ? -1 : watched->get(), POLLIN});
    }
  }
  const timespec limit{timeout.count() / 1'000'000, timeout.count() % 1'000'000 * 1000};
  if (ppoll(events.data(), events.size(), &limit, nullptr) <= 0) return;

  const pollfd* event = events.data();
  for (auto& [pe, connection] : connections_) {
    const bool readable = event++->revents != 0;
    bool ended = event++->revents != 0;
    if (!readable && !ended) continue;
    while (std::optional<Packet> packet = take_packet(connection.socket)) {
      if (packet->bytes.empty()) {
        ended = true;
        break;
      }
      deliver({pe, MessageKind::descriptor, std::string(Unpacker(packet->bytes).text()),
               std::move(packet->descriptor)});
    }
    if (!ended) continue;
    connection.lost = true;
    lost(pe);
  }
}

}  // namespace tilewire::comm
