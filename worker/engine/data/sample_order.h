// Which record each sample is. All of it is integer arithmetic with no table of records, and it must never change:
// a job that resumes under a later release relies on the same order.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace muster {

// A key for the order of one corpus in one epoch.
uint64_t ShuffleKey(uint64_t seed, uint64_t corpus, uint64_t epoch);

// Where `index` goes in the permutation of [0, size) that `key` chooses.
int64_t Permute(int64_t index, int64_t size, uint64_t key);

// Holds a share of a corpus's records out: one, chosen by the seed, from each of so many equal stretches. So the rest
// keep their order, and the held-out ones come from all over the files.
class HeldOutSplit {
 public:
  // A fraction above 0 holds at least one record out and keeps at least one.
  HeldOutSplit(int64_t records, double fraction, uint64_t seed);

  int64_t held_out() const { return held_out_; }
  int64_t kept() const { return records_ - held_out_; }
  // The record that is the `index`th of its kind.
  int64_t HeldOutAt(int64_t index) const;
  int64_t KeptAt(int64_t index) const;

 private:
  int64_t StretchStart(int64_t stretch) const;

  int64_t records_;
  int64_t held_out_ = 0;
  uint64_t seed_;
};

// Deals samples out to corpora. Among the first n samples, each corpus has its share to within log2(corpora).
class Blend {
 public:
  struct Draw {
    int corpus = 0;
    // How many samples that corpus got before this one.
    int64_t index = 0;
  };

  // At least one weight, all positive.
  explicit Blend(std::span<const double> weights);

  Draw At(int64_t sample) const;

 private:
  double Build(std::span<const double> weights, int first, int end);

  // A balanced tree over the corpora. The node that parts them at corpus i sends left_share_[i] / 2^63 to the left.
  std::vector<uint64_t> left_share_;
};

}  // namespace muster
