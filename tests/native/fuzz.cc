// libFuzzer target: any attributes and shapes either run within their buffers or are refused.
#include "encoded_call.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string line(reinterpret_cast<const char*>(data), size);
  try {
    const jb::testing::EncodedCall call(line);
    jb::testing::ForEachIsa([&] { call.Run(jb::CallingThread()); });
  } catch (const jb::InvalidInput&) {
    // The line is not a call.
  }
  return 0;
}

// A call is valid only while its numbers agree, so most mutations replace a number everywhere.
extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size,
                                          unsigned seed) {
  jb::testing::Random random(seed);
  const std::string line(reinterpret_cast<const char*>(data), size);
  const char* const digits = "-0123456789";
  std::vector<std::pair<size_t, std::string>> numbers;
  for (size_t at = 0; (at = line.find_first_of(digits, at)) != std::string::npos;) {
    const std::string number = line.substr(at, line.find_first_not_of(digits, at) - at);
    if (at > 0 && line[at - 1] == ' ') numbers.emplace_back(at, number);
    at += number.size();
  }
  if (numbers.empty() || random.OneIn(3)) return LLVMFuzzerMutate(data, size, max_size);

  const auto chosen = numbers[random.Between(0, numbers.size() - 1)];
  const int64_t value = random.OneIn(4) ? (int64_t{1} << random.Between(4, random.Of({28, 62}))) +
                                              random.Between(-1, 1)
                        : random.OneIn(9) ? random.Of({INT64_MIN, INT64_MAX, INT32_MIN, INT32_MAX})
                                          : random.Between(-2, random.Of({1, 4, 70}));
  const bool everywhere = random.OneIn(2);
  std::string mutated = line;
  for (auto number = numbers.rbegin(); number != numbers.rend(); ++number) {
    if (everywhere ? number->second == chosen.second : *number == chosen) {
      mutated.replace(number->first, number->second.size(), std::to_string(value));
    }
  }
  return mutated.copy(reinterpret_cast<char*>(data), max_size);
}
