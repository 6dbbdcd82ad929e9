def select_muon_kernels(compilation):
    return [kernel for kernel in compilation.kernels if "newton_schulz" in kernel.op_name]


def test_each_iteration_is_three_bfloat16_products_and_one_small_kernel(compile_preset):
    compilation = compile_preset("modern:small")
    stack_count = sum(spec.role == "matrix" for spec in compilation.plan.blueprint.specs.values())
    kernels = select_muon_kernels(compilation)
    products = [kernel for kernel in kernels if kernel.flop_count]
    assert {kernel.category for kernel in products} == {"matmul bf16"}
    assert len(products) == 3 * 5 * stack_count
    small_kernels = [kernel for kernel in kernels if kernel.byte_count < 2.1 * 2 * 2 * 384**2]
    assert len(kernels) - len(products) - len(small_kernels) <= stack_count  # the norm


def test_muon_under_fsdp_needs_no_more_memory_than_adamw(compile_preset):
    settings = {
        "model__layers": 8,
        "model__width": 2048,
        "model__heads": 16,
        "model__scan_layers": True,
        "train__batch_size": 8,
        "mesh__fsdp": 8,
    }
    muon = compile_preset("modern", 8, **settings)
    assert not [kernel for kernel in select_muon_kernels(muon) if "all-gather" in kernel.opcode]
    adamw = compile_preset("modern", 8, optimizer__name="adamw", **settings)
    assert muon.bytes_per_device <= adamw.bytes_per_device
