"""XLA's options for the training step and the validation step."""

CompilerOptions = dict[str, str | int | bool]

CPU_OPTIONS: CompilerOptions = {
    # By default, every buffer starts as early as it can, for the sake of more threads.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    "xla_cpu_prefer_vector_width": 512,
}

GPU_OPTIONS: CompilerOptions = {
    # Merging the query, key and value products costs a copy of their outputs and of the gradients.
    "xla_gpu_dot_merger_threshold_mb": 0,
    # cuBLAS applies the bias and GELU in a product's epilogue, and needs far less autotuning.
    "xla_gpu_enable_triton_gemm": False,
    # Combined across unrolled layers, FSDP's reduce-scatters keep whole gradients in memory.
    "xla_gpu_reduce_scatter_combine_threshold_bytes": 1024,
}

# Either option replaces the atomics of scatter, cuBLAS and cuDNN attention's backward pass, and
# selects the first kernel configuration instead of the fastest measured one. Some XLA passes test
# only one of the two.
DETERMINISTIC_GPU_OPTIONS: CompilerOptions = {
    "xla_gpu_deterministic_ops": True,
    "xla_gpu_exclude_nondeterministic_ops": True,
}


def select_compiler_options(platform: str, deterministic: bool) -> CompilerOptions:
    """Return `jax.jit`'s `compiler_options` for a target device whose `.platform` is `platform`.

    `deterministic` is `train.deterministic`. CPU and TPU programs are deterministic without it.
    """
    if platform == "cpu":
        return dict(CPU_OPTIONS)
    if platform == "gpu" and deterministic:
        return GPU_OPTIONS | DETERMINISTIC_GPU_OPTIONS
    if platform == "gpu":
        return dict(GPU_OPTIONS)
    return {}
