// Goes into the source of each library that Inductor builds, ahead of the code that Inductor writes.
//
// That code creates a tensor object for every buffer and every view, in every call, which in a small network takes
// longer than the arithmetic. So each place in it makes its small tensor once, and keeps it. This is safe where no
// place is reached twice in a call, and where the results leave as copies.

namespace shims {

constexpr int64_t MOST_KEPT_ELEMENTS = 4096;  // larger buffers are quicker in memory that another has just freed
static std::vector<RAIIAtenTensorHandle> kept;  // by place
static std::vector<void*> kept_memory;

static void* memory_of(AtenTensorHandle tensor) {
    void* memory;
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_data_ptr(tensor, &memory));
    return memory;
}

static bool is_kept(size_t place) { return place < kept.size() && kept[place].get(); }

static AtenTensorHandle another_handle(AtenTensorHandle tensor) {
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_new_tensor_handle(tensor, &tensor));
    return tensor;
}

static void keep(size_t place, AtenTensorHandle tensor) {
    int64_t elements;
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_numel(tensor, &elements));
    if (!KEEPS_TENSORS || elements == 0 || elements > MOST_KEPT_ELEMENTS) return;
    kept.resize(std::max(kept.size(), place + 1));
    kept[place] = RAIIAtenTensorHandle(another_handle(tensor));
    kept_memory.push_back(memory_of(tensor));
}

static AOTITorchError buffer(size_t place, int64_t ndim, const int64_t* sizes, const int64_t* strides, int32_t dtype,
                             int32_t device, int32_t index, AtenTensorHandle* out) {
    if (is_kept(place)) return aoti_torch_new_tensor_handle(kept[place], out);
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(ndim, sizes, strides, dtype, device, index, out));
    keep(place, *out);
    return AOTI_TORCH_SUCCESS;
}

static AtenTensorHandle view(size_t place, AtenTensorHandle base, int64_t ndim, const int64_t* sizes,
                             const int64_t* strides, int64_t offset) {
    if (is_kept(place)) return another_handle(kept[place]);
    AtenTensorHandle made = reinterpret_tensor_wrapper(base, ndim, sizes, strides, offset);
    if (std::count(kept_memory.begin(), kept_memory.end(), memory_of(base))) keep(place, made);
    return made;
}

// rl_lightning::copied, of a contiguous tensor. It takes a fifth of the time of `clone`.
static AOTITorchError aoti_torch_cpu_copied(AtenTensorHandle tensor, AtenTensorHandle* out) {
    int64_t ndim, elements, *sizes, *strides;
    int32_t dtype;
    if (aoti_torch_get_dim(tensor, &ndim) || aoti_torch_get_numel(tensor, &elements)
        || aoti_torch_get_sizes(tensor, &sizes) || aoti_torch_get_strides(tensor, &strides)
        || aoti_torch_get_dtype(tensor, &dtype)
        || aoti_torch_empty_strided(ndim, sizes, strides, dtype, aoti_torch_device_type_cpu(), -1, out))
        return AOTI_TORCH_FAILURE;
    if (elements) std::memcpy(memory_of(*out), memory_of(tensor), elements * aoti_torch_dtype_element_size(dtype));
    return AOTI_TORCH_SUCCESS;
}

#ifdef BRGEMM_SYMBOL
void brgemm(int64_t rows, int64_t columns, int64_t inner, int64_t left_stride, int64_t right_stride,
            int64_t result_stride, bool add, const void* left, const void* right, void* result, bool packed)
    asm(BRGEMM_SYMBOL);

// rl_lightning::brgemm, of contiguous matrices.
static AOTITorchError product(size_t place, AtenTensorHandle left, AtenTensorHandle right, AtenTensorHandle* out) {
    int64_t *left_sizes, *right_sizes;
    if (aoti_torch_get_sizes(left, &left_sizes) || aoti_torch_get_sizes(right, &right_sizes)) return AOTI_TORCH_FAILURE;
    const int64_t rows = left_sizes[0], inner = left_sizes[1], columns = right_sizes[1];
    const int64_t sizes[] = {rows, columns}, strides[] = {columns, 1};
    buffer(place, 2, sizes, strides, aoti_torch_dtype_float32(), aoti_torch_device_type_cpu(), -1, out);
    brgemm(rows, columns, inner, inner, columns, columns, false, memory_of(left), memory_of(right), memory_of(*out),
           false);
    return AOTI_TORCH_SUCCESS;
}
#endif

}  // namespace shims

using shims::aoti_torch_cpu_copied;
#define aoti_torch_empty_strided(...) shims::buffer(__COUNTER__, __VA_ARGS__)
#define reinterpret_tensor_wrapper(...) shims::view(__COUNTER__, __VA_ARGS__)
#define aoti_torch_cpu_brgemm(...) shims::product(__COUNTER__, __VA_ARGS__)
