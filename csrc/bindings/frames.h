// Who is calling: the user's line, the innermost line and the running modules, read off Python's stack at a launch.
#pragma once

#include <pybind11/pybind11.h>

#include "errors/record.h"

namespace safeops {

// classify(code) returns (number, author) once for each code object. `serials` maps id(module) to a number, and
// enrol(module) adds one. Only numbers travel with a launch, so it keeps no model alive.
void connect_frames(pybind11::object classify, pybind11::type module_type, pybind11::dict serials,
                    pybind11::object enrol);

void note_callers(Origin& origin);

}  // namespace safeops
