// Checks that a call refuses a bad argument, with a message that has each of some words.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <stdexcept>
#include <string>
#include <vector>

namespace narrowbit::test {

inline void expect_refusal(const std::vector<std::string>& words,
                           const std::function<void()>& call) {
  try {
    call();
    ADD_FAILURE() << "no error about " << words[0];
  } catch (const std::invalid_argument& error) {
    const std::string message = error.what();
    for (const std::string& word : words) {
      EXPECT_NE(message.find(word), std::string::npos) << message << "\nlacks " << word;
    }
  }
}

}  // namespace narrowbit::test
