// Streams and graphs. Work is done when it is issued, unless its stream is being captured.
#pragma once

#include <functional>
#include <vector>

namespace driver {

using Work = std::function<void()>;
using Graph = std::vector<Work>;

struct Stream {
  bool waits_for_default;
};

Stream* create_stream(bool waits_for_default);
void destroy_stream(Stream* stream);

// A null stream is the default one.
void submit(Stream* stream, Work work);

void begin_capture(Stream* stream);
Graph end_capture(Stream* stream);

// Throw if `call` is made while any stream, or this one, is being captured.
void forbid_during_capture(const char* call);
void forbid_during_capture(const char* call, Stream* stream);

}  // namespace driver
