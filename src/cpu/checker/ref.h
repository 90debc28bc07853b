#pragma once

#include <cstdint>
#include <utility>

namespace tilewire::cpu::check {

/// The base of whatever a `Ref` holds.
struct Counted {
  Counted() = default;
  Counted(const Counted& /*other*/) {}
  Counted& operator=(const Counted&) = delete;

  mutable std::uint32_t references = 0;
};

/// A `std::shared_ptr` of one word with no atomic count. The checker holds several for each tile of
/// memory, and uses all under one lock.
template <class T>
class Ref {
 public:
  Ref() = default;
  explicit Ref(T* object) : object_(object) {
    if (object_ != nullptr) ++object_->references;
  }
  Ref(const Ref& other) : Ref(other.object_) {}
  Ref(Ref&& other) noexcept : object_(std::exchange(other.object_, nullptr)) {}
  Ref& operator=(Ref other) noexcept {
    std::swap(object_, other.object_);
    return *this;
  }
  ~Ref() {
    if (object_ != nullptr && --object_->references == 0) delete object_;
  }

  template <class... Fields>
  static Ref make(Fields&&... fields) {
    return Ref(new T{{}, std::forward<Fields>(fields)...});
  }

  [[nodiscard]] T* get() const { return object_; }
  T* operator->() const { return object_; }
  T& operator*() const { return *object_; }
  explicit operator bool() const { return object_ != nullptr; }
  bool operator==(const Ref&) const = default;

 private:
  T* object_ = nullptr;
};

}  // namespace tilewire::cpu::check
