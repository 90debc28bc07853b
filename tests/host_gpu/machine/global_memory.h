#pragma once

#include <cstddef>
#include <optional>
#include <vector>

/// Device memory and pinned memory are both the host's. The machine knows each allocation to the
/// byte, and which devices reach it. A kernel may touch nothing else.
namespace host_gpu::global_memory {

/// The owner of pinned memory, which every device reaches.
inline constexpr int kHost = -1;

/// The device whose work is running. Only the scheduler's thread touches it.
inline int running_device = 0;

/// Null if there is no room. The contents are poison.
void* allocate(std::size_t bytes, int owner);
/// False unless `allocate` gave this address.
bool release(void* address);
/// Lets one device reach what `allocate` gives another. False if it already could.
bool enable_peer_access(int from, int to);

/// Notes memory that the caller has mapped. Unless it is the host's, nothing reaches it before
/// `grant_access`. With `copies` it is a multicast address of those.
void add_mapping(void* address, std::size_t bytes, int owner, std::vector<std::byte*> copies = {});
void remove_mapping(void* address);
void grant_access(void* mapping, int device);

bool contains(const void* address, std::size_t bytes);
std::optional<int> owner_of(const void* address);
bool is_reached(const void* address, int device);
/// Of all that `device` owns.
std::size_t bytes_in_use(int device);

// Only the scheduler's thread calls the rest.

/// Faults unless the bytes lie in one allocation that the running device reaches.
void check(const char* access, const void* address, std::size_t bytes);

/// Where each device holds what a multicast address stands for. Faults at any other address.
std::vector<void*> multicast_copies(const void* address, std::size_t bytes);

}  // namespace host_gpu::global_memory
