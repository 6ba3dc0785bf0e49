#include "bindings/frames.h"

#include <frameobject.h>

#include <algorithm>
#include <unordered_map>

// Python 3.11 has no public way to read one local, and reading all of them takes microseconds for each frame.
#if PY_VERSION_HEX >= 0x030b0000 && PY_VERSION_HEX < 0x030c0000
#include <internal/pycore_frame.h>
#endif

namespace safeops {
namespace {

namespace py = pybind11;

// As safeops.faults.callers.Author.
enum Author { kFramework, kModelLibrary, kOtherLibrary, kUser };

struct Function {
  int32_t number, author;
  bool is_method;
};

struct Callers {
  py::object classify, module_type, serials, enrol;
  py::str self{"self"};
  // `classify` keeps each code object alive, so an address is never reused.
  std::unordered_map<PyObject*, Function> functions;
};

Callers* callers = nullptr;

Function function_of(PyFrameObject* frame) {
  const auto code = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
  const auto known = callers->functions.find(code.ptr());
  if (known != callers->functions.end()) return known->second;
  const auto [number, author] = callers->classify(code).cast<std::pair<int32_t, int32_t>>();
  const bool is_method =
      code.attr("co_argcount").cast<int>() > 0 && callers->self.equal(code.attr("co_varnames").cast<py::tuple>()[0]);
  return callers->functions[code.ptr()] = {number, author, is_method};
}

py::object self_of(PyFrameObject* frame) {
#if PY_VERSION_HEX >= 0x030c0000
  PyObject* self = PyFrame_GetVar(frame, callers->self.ptr());
  if (!self) PyErr_Clear();
  return py::reinterpret_steal<py::object>(self);
#else
#if PY_VERSION_HEX >= 0x030b0000
  PyObject* self = frame->f_frame->localsplus[0];
#else
  PyObject* self = frame->f_localsplus[0];
#endif
  return py::reinterpret_borrow<py::object>(self && PyCell_Check(self) ? PyCell_GET(self) : self);
#endif
}

// An offset into the bytecode: turning it into a line number is slow, and can wait for a fault.
int32_t instruction_of(PyFrameObject* frame) {
#if PY_VERSION_HEX >= 0x030b0000
  return PyFrame_GetLasti(frame);
#else
  return frame->f_lasti * 2;
#endif
}

int32_t serial_of(py::handle module) {
  const py::int_ address(reinterpret_cast<uintptr_t>(module.ptr()));
  PyObject* known = PyDict_GetItem(callers->serials.ptr(), address.ptr());
  return known ? int32_t(PyLong_AsLong(known)) : callers->enrol(module).cast<int32_t>();
}

}  // namespace

void connect_frames(py::object classify, py::type module_type, py::dict serials, py::object enrol) {
  // Never destroyed: Python is gone by the time static destructors run.
  callers = new Callers;
  callers->classify = classify, callers->module_type = module_type, callers->serials = serials, callers->enrol = enrol;
}

void note_callers(Origin& origin) {
  PyObject* modules[kModules] = {};
  int found = 0, best = kFramework;
  auto held = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  while (held && (best != kUser || found < kModules)) {
    auto* frame = reinterpret_cast<PyFrameObject*>(held.ptr());
    const Function function = function_of(frame);
    if (function.author > best) {
      origin.user = {function.number, instruction_of(frame)};
      if (best == kFramework) origin.inner = origin.user;
      best = function.author;
    }
    if (function.is_method && found < kModules) {
      const py::object self = self_of(frame);
      if (self && PyObject_TypeCheck(self.ptr(), reinterpret_cast<PyTypeObject*>(callers->module_type.ptr())) &&
          std::find(modules, modules + found, self.ptr()) == modules + found) {
        origin.modules[found] = serial_of(self);
        modules[found++] = self.ptr();
      }
    }
    held = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetBack(frame)));
  }
}

}  // namespace safeops
