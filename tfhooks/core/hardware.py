"""Accelerators by name: their peak FLOP/s and their memory."""

from __future__ import annotations

import re
from typing import NamedTuple

from tfhooks.core.arguments import positive_number, whole_number

GIB = 2**30


class _Chip(NamedTuple):
    """TFLOP/s are dense, in bfloat16, or in float16 where it has none.

    The memory is what a program can use.
    """

    teraflops: float
    gibibytes: float
    in_name: int = 1  # How much one chip adds to the number in a TPU's name.
    cores: int = 1  # The cores that a program sees. A v4's or a v5p's two act as one.


# The memory is the compiler's figure for a v2 (erfanzar/EasyDeL#78), a v3 (LargeWorldModel/LWM#60)
# and a v4 (erfanzar/EasyDeL#166), and the runtime's for a v6e (vllm-project/vllm#16211). The others
# are nominal.
_TPUS = {
    "v2": _Chip(45, 2 * 7.48, 2, 2),  # Of 16 and 32 GiB, each core's runtime keeps 0.52.
    "v3": _Chip(123, 2 * 15.48, 2, 2),
    "v4": _Chip(275, 30.75, 2),
    "v5e": _Chip(197, 16),
    "v5litepod": _Chip(197, 16),
    "v5p": _Chip(459, 95, 2),
    "v6e": _Chip(918, 31.25),
    "7x": _Chip(2307, 192, 2, 2),
}
# The memory is what TensorFlow takes after the driver's share and its own reserve, which it logs as
# "Created device ... with 13757 MB memory". Each figure is the lower median of 6 to 10 such lines
# in public GitHub repositories, and for an H100 and an H200 the only one. V100s and A100s are SXM.
# The B200's is inferred: the 178.35 GiB that CUDA reports in pytorch/ao#4002, less the 1,800 MiB
# that MinSystemMemory in TensorFlow's gpu_device.cc reserves.
_GPUS = {
    "t4": _Chip(65, 13_757 / 1024),
    "l4": _Chip(121, 20_795 / 1024),
    "v100": _Chip(125, 14_648 / 1024),
    "v100-32gb": _Chip(125, 30_988 / 1024),
    "a100": _Chip(312, 38_341 / 1024),
    "a100-80gb": _Chip(312, 79_188 / 1024),
    "h100": _Chip(989.5, 78_763 / 1024),
    "h200": _Chip(989.5, 138_533 / 1024),
    "b200": _Chip(2250, 180_830 / 1024),
}
_DESCRIBED = re.compile(r"(gpu|tpu):((?:(?:cores|gb|tflops)=\d+(?:\.\d+)?(?:,|$))+)")


class Device(NamedTuple):
    """`cores` are a TPU's cores or a number of GPUs. `capacity` is in bytes, for each."""

    name: str
    is_tpu: bool
    cores: int
    capacity: int
    peak_flops: float


def device_named(name: str, argument: str = "device") -> Device:
    """The device with a name such as "v3-8" or "8xH100", or with a description of its cores.

    >>> device_named("v3-32").peak_flops, device_named("gpu:cores=2,gb=24,tflops=165").cores
    (1968000000000000.0, 2)
    """
    text = re.sub(r"\s", "", str(name).lower())
    tpu = re.fullmatch(r"(?:tpu[_-]?)?(\w+)-([1-9]\d*)", text)
    if tpu and tpu[1] in _TPUS:
        return _of_chips(name, True, _TPUS[tpu[1]], int(tpu[2]) / _TPUS[tpu[1]].in_name)
    gpu = re.fullmatch(r"(?:([1-9]\d*)x)?([\w-]+)", text)
    if gpu and gpu[2] in _GPUS:
        return _of_chips(name, False, _GPUS[gpu[2]], int(gpu[1] or 1))
    described = _DESCRIBED.fullmatch(text)
    if described and "gb=" in text and "tflops=" in text:
        facts = {key: float(value) for key, value in re.findall(r"(\w+)=([\d.]+)", text)}
        chip = _Chip(positive_number("tflops", facts["tflops"]), positive_number("gb", facts["gb"]))
        cores = whole_number("cores", facts.get("cores", 1))
        return _of_chips(name, described[1] == "tpu", chip, cores)
    raise ValueError(
        f'{argument}={name!r} is not a known device. Give a TPU such as "v3-8" '
        f'({", ".join(_TPUS).replace("7x", "tpu7x")}), GPUs such as "8xA100" '
        f'({", ".join(_GPUS).upper()}), or a description such as "gpu:cores=2,gb=24,tflops=165".'
    )


def peak_flops_of(hardware: float | str, argument: str = "peak_flops") -> float:
    """A number as it is, or the peak of a device's name."""
    if isinstance(hardware, str):
        return device_named(hardware, argument).peak_flops
    return positive_number(argument, hardware)


def _of_chips(name: str, is_tpu: bool, chip: _Chip, chips: float) -> Device:
    capacity = int(chip.gibibytes * GIB / chip.cores)
    cores = max(int(chips * chip.cores), 1)
    return Device(name, is_tpu, cores, capacity, chip.teraflops * 1e12 * chips)
