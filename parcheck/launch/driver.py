"""Questions for the CUDA driver itself. As a script, it prints the visible GPUs as JSON."""

import ctypes
import json
import os

_NOT_INITIALIZED = 3


def is_started() -> bool:
    """Whether this process has initialised CUDA, after which its forks cannot use it."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _NOT_INITIALIZED)


def visible_gpus() -> list[tuple[str, int]]:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count = ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    found = []
    for index in range(count.value):
        device, name, memory = ctypes.c_int(), ctypes.create_string_buffer(256), ctypes.c_size_t()
        driver.cuDeviceGet(ctypes.byref(device), index)
        driver.cuDeviceGetName(name, len(name), device)
        driver.cuDeviceTotalMem_v2(ctypes.byref(memory), device)
        found.append((name.value.decode(), memory.value))
    return found


if __name__ == "__main__":
    print(json.dumps(visible_gpus()))
