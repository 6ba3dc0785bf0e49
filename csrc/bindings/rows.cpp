// Row gather, row scatter and their gradient.
#include "bindings/call.h"

namespace safeops {
namespace {

// `indexed` is the side that the index points into. `walked` has `count` places along `dim`; null: it is contiguous.
void lay_out(CopyRows& work, const Tensor& indexed, const Tensor* walked, int dim, int64_t count) {
  int64_t* indexed_strides = work.scatter ? work.to_strides : work.from_strides;
  int64_t* walked_strides = work.scatter ? work.from_strides : work.to_strides;
  int64_t after = indexed.item_bytes;
  for (int axis = 0; axis < indexed.rank; ++axis) after *= axis == dim ? count : indexed.sizes[axis];
  for (int axis = 0; axis < indexed.rank; ++axis) {
    const int64_t size = axis == dim ? count : indexed.sizes[axis];
    after /= size;
    if (axis != dim && size == 1) continue;
    const int64_t there = indexed.strides[axis] * indexed.item_bytes;
    const int64_t here = walked ? walked->strides[axis] * indexed.item_bytes : after;
    const int last = work.rank - 1;
    if (axis != dim && last >= 0 && last != work.axis && indexed_strides[last] == there * size &&
        walked_strides[last] == here * size) {
      work.sizes[last] *= size;
    } else {
      expect(work.rank < CopyRows::kMaxAxes, "at most 8 strided axes");
      if (axis == dim) work.axis = work.rank;
      work.sizes[work.rank++] = size;
    }
    indexed_strides[work.rank - 1] = there, walked_strides[work.rank - 1] = here;
  }

  const int last = work.rank - 1;
  work.row_bytes = indexed.item_bytes;
  if (last != work.axis && work.to_strides[last] == work.row_bytes && work.from_strides[last] == work.row_bytes) {
    work.row_bytes *= work.sizes[--work.rank];
  }
  work.rows = 1;
  for (int axis = 0; axis < work.rank; ++axis) work.rows *= work.sizes[axis];
}

int copy_rows(py::handle watch, py::handle to_handle, py::handle from_handle, int dim, py::handle index_handle,
              bool scatter, bool wrap) {
  const Tensor to(to_handle), from(from_handle, to), index(index_handle, to);
  const Tensor &indexed = scatter ? to : from, &walked = scatter ? from : to;
  expect(dim >= 0 && dim < indexed.rank, "an axis of the tensor");
  expect(to.item_bytes == from.item_bytes, "elements of one size");
  expect(!scatter || from.rank == to.rank, "a source of the destination's rank");
  int64_t moved = 1;
  for (int axis = 0; axis < indexed.rank; ++axis) {
    const int64_t size = axis == dim ? index.count : indexed.sizes[axis];
    expect(!scatter || from.sizes[axis] == size, "a row for each index");
    moved *= size;
  }
  expect(scatter || !wrap, "no negative indices in a gather");
  if (!scatter) to.block(from.dtype, moved);
  if (!index.count) return kNothingToSee;

  Call call(to);
  const Checked checked(call, watch, index, wrap ? -indexed.sizes[dim] : 0, indexed.sizes[dim], py::tuple(), dim);
  if (!moved) return call.launch(GuardIndices{checked.rule, checked.rule.index, nullptr, {}, 0, checked.sink}, 0);
  CopyRows work = {checked.rule, to.data, from.data, scatter, 0, -1, 0, 0, {}, {}, {}, checked.sink};
  lay_out(work, indexed, scatter ? &walked : nullptr, dim, index.count);
  return call.launch(work, moved * to.item_bytes);
}

void sum_rows(py::handle sums_handle, py::handle rows_handle, py::handle keys_handle, py::handle order,
              py::handle partials, int64_t skip, bool mean) {
  const Tensor sums(sums_handle), rows(rows_handle, sums), keys(keys_handle, sums);
  expect(sums.rank == 2 && sums.is_real(), "a table of floating-point sums");
  expect(keys.dtype == DType::kInt32 || keys.dtype == DType::kInt64, "int32 or int64 keys");
  if (!sums.count) return;
  const int64_t count = keys.count, width = sums.sizes[1];
  const DType wide = sums.dtype == DType::kDouble ? DType::kDouble : DType::kFloat;
  const SumRows work = {rows.block(sums.dtype, count * width),
                        sums.dtype,
                        count,
                        width,
                        keys.block(keys.dtype, count),
                        keys.dtype,
                        Tensor(order, sums).int64s(count),
                        skip,
                        mean,
                        sums.block(sums.dtype, sums.count),
                        sums.sizes[0],
                        Tensor(partials, sums).block(wide, SumRows::partial_rows(count) * width)};
  Call(sums).launch(work, (sums.count + rows.count) * sums.item_bytes);
}

}  // namespace

void bind_rows(py::module_& module) {
  module.def("copy_rows", copy_rows);
  module.def("sum_rows", sum_rows);
  module.def("partial_rows", SumRows::partial_rows);
}

}  // namespace safeops
