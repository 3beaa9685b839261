#include "streams.h"

#include <cstdint>
#include <map>
#include <set>

#include "faults.h"

namespace driver {
namespace {

auto& streams = *new std::set<Stream*>;
auto& captures = *new std::map<Stream*, Graph>;

// CUDA also names default streams by the handles 1 and 2.
bool is_default(Stream* stream) { return reinterpret_cast<uintptr_t>(stream) <= 2; }

void check_exists(Stream* stream) {
  if (!streams.count(stream)) throw Fault{kInvalidHandle, "illegal call: no such stream"};
}

void check_usable(Stream* stream) {
  if (!is_default(stream)) return check_exists(stream);
  for (const auto& [captured, graph] : captures) {
    if (captured->waits_for_default) forbid_during_capture("use of the default stream");
  }
}

}  // namespace

Stream* create_stream(bool waits_for_default) {
  return *streams.insert(new Stream{waits_for_default}).first;
}

void destroy_stream(Stream* stream) {
  check_exists(stream);
  captures.erase(stream);
  streams.erase(stream);
  delete stream;
}

void submit(Stream* stream, Work work) {
  check_usable(stream);
  if (auto capture = captures.find(stream); capture != captures.end()) {
    capture->second.push_back(std::move(work));
  } else {
    work();
  }
}

void begin_capture(Stream* stream) {
  check_exists(stream);
  forbid_during_capture("cudaStreamBeginCapture", stream);
  captures[stream];
}

Graph end_capture(Stream* stream) {
  auto capture = captures.extract(stream);
  if (!capture) throw Fault{kInvalidValue, "illegal call: the stream is not being captured"};
  return std::move(capture.mapped());
}

void forbid_during_capture(const char* call) {
  if (captures.empty()) return;
  throw Fault{kCaptureUnsupported, format("illegal call: %s while a graph is captured", call)};
}

void forbid_during_capture(const char* call, Stream* stream) {
  check_usable(stream);
  if (captures.count(stream)) forbid_during_capture(call);
}

}  // namespace driver
