// A vector of bounded length that never allocates, because planning runs on every call.
#pragma once

#include <cassert>
#include <initializer_list>
#include <utility>

namespace jb {

template <class T, int kCapacity>
class SmallVector {
 public:
  SmallVector() {}
  SmallVector(std::initializer_list<T> items) {
    for (const T& item : items) push_back(item);
  }
  SmallVector(const SmallVector& other) { *this = other; }
  SmallVector& operator=(const SmallVector& other) {
    size_ = other.size_;
    for (int i = 0; i < size_; ++i) items_[i] = other.items_[i];
    return *this;
  }

  int size() const {
    // Compilers cannot see this across calls, and then find paths that index past the items.
    if (size_ > kCapacity) __builtin_unreachable();
    return size_;
  }
  bool empty() const { return size_ == 0; }
  T* begin() { return items_; }
  T* end() { return items_ + size_; }
  const T* begin() const { return items_; }
  const T* end() const { return items_ + size_; }
  T& operator[](int i) { return items_[i]; }
  const T& operator[](int i) const { return items_[i]; }
  T& back() { return items_[size_ - 1]; }
  const T& back() const { return items_[size_ - 1]; }

  void push_back(const T& item) {
    assert(size_ < kCapacity);
    items_[size_++] = item;
  }
  T Take(int i) {
    const T item = items_[i];
    for (--size_; i < size_; ++i) items_[i] = items_[i + 1];
    return item;
  }
  // Stable, and unlike std::stable_sort it does not allocate.
  template <class Less>
  void Sort(Less less) {
    for (int i = 1; i < size_; ++i) {
      for (int j = i; j > 0 && less(items_[j], items_[j - 1]); --j) {
        std::swap(items_[j], items_[j - 1]);
      }
    }
  }

 private:
  int size_ = 0;
  T items_[kCapacity];
};

}  // namespace jb
