"""Questions for the CUDA driver itself. As a script, it prints what `survey` finds, as JSON."""

import ctypes
import json
import os
from typing import Any

_NOT_INITIALIZED = 3
_COMPUTE_MODE = 20  # a device attribute
_MEANINGS = {
    34: "the library is only a stub",
    100: "no GPU is visible",
    101: "CUDA_VISIBLE_DEVICES names a GPU wrongly, or twice",
    802: "the system is not ready: is the fabric manager running?",
    803: "the driver's library and its kernel module have different versions",
    804: "this GPU does not support the forward-compatibility library",
    999: "an unknown error",
}


def is_started() -> bool:
    """Whether this process has initialised CUDA, after which its forks cannot use it."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _NOT_INITIALIZED)


def survey() -> dict[str, Any]:
    """The fields of `devices.Survey`. It creates no context, so it occupies no GPU."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        return {"problem": str(error)}
    count, version = ctypes.c_int(), ctypes.c_int()
    if code := driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        meaning = f" ({_MEANINGS[code]})" if code in _MEANINGS else ""
        return {"code": code, "problem": f"cuInit gave CUDA error {code}{meaning}"}
    driver.cuDriverGetVersion(ctypes.byref(version))
    gpus = [_gpu(driver, index) for index in range(count.value)]
    return {"code": 0, "version": version.value, "gpus": gpus}


def _gpu(driver: ctypes.CDLL, index: int) -> dict[str, Any]:
    device, mode, memory = ctypes.c_int(), ctypes.c_int(), ctypes.c_size_t()
    name, uuid = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
    driver.cuDeviceGet(ctypes.byref(device), index)
    driver.cuDeviceGetName(name, len(name), device)
    driver.cuDeviceTotalMem_v2(ctypes.byref(memory), device)
    driver.cuDeviceGetAttribute(ctypes.byref(mode), _COMPUTE_MODE, device)
    driver.cuDeviceGetUuid(uuid, device)  # for a MIG slice, the whole card's: NCCL goes by the card
    return {
        "name": name.value.decode(),
        "memory": memory.value,
        "uuid": uuid.raw.hex(),
        "compute_mode": mode.value,
    }


if __name__ == "__main__":
    print(json.dumps(survey()))
