"""Compiling for an accelerator that is not there. Import this before JAX."""

import os

os.environ |= {
    "JAX_PLATFORMS": "cpu",
    "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1",
    "XLA_FLAGS": "--xla_gpu_autotune_level=0",  # tuning would need the device
    "TPU_SKIP_MDS_QUERY": "1",  # or libtpu asks a cloud's metadata server
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
}

import jax
import jax.numpy as jnp
from jax.experimental import topologies

import q7x2
from q7x2.quants.formats.table import byte_count

H100 = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 1 << 16,
    "registers_per_core_limit": 1 << 16,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 227 << 10,
    "shared_memory_per_core": 228 << 10,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "l2_cache_size": 50 << 20,
    "memory_bandwidth": 3_352_320_000_000,
    "device_memory_size": 84_942_979_072,
    "cuda_compute_capability": "{major: 9}",
}


def absent_device(platform):
    if platform == "tpu":
        return topologies.get_topology_desc("v5e:2x2", "tpu").devices[0]
    facts = " ".join(f"{name}: {value}" for name, value in H100.items())
    target = (
        f'gpu_device_info {{{facts}}} platform_name: "CUDA" dnn_version_info {{major: 9}} '
        'device_description_str: "NVIDIA H100"'
    )
    topology = topologies.get_topology_desc("h100", "cuda", target_config=target, topology="1x1x1")
    return topology.devices[0]


def placed(device, *arguments):
    place = jax.sharding.SingleDeviceSharding(device)
    return jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=place), arguments
    )


def abstract_weight(format, rows, columns):
    blocks = jax.ShapeDtypeStruct((rows, byte_count("a row", format, (columns,))), jnp.uint8)
    return jax.eval_shape(lambda data: q7x2.QuantizedArray.from_bytes(data, format), blocks)
