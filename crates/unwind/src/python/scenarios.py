"""Programs for the tests of Python frames. The argument chooses one."""

import asyncio
import ctypes
import os
import sys
import threading
import traceback


def report():
    """Prints the caller's thread and its stack, as Python itself sees it."""
    frames = traceback.extract_stack()[:-1]
    stack = ";".join(f"{frame.name} {frame.filename}:{frame.lineno}" for frame in frames)
    os.write(1, f"{os.getpid()}\t{threading.get_native_id()}\t{stack}\n".encode())


def park(*_):
    """Reports the stack, and blocks on the same line until the test has looked at it."""
    return report() or len(os.read(0, 1))


class Parked:
    def __init__(self, does_park):
        if does_park:
            park()


def generator():
    yield park()


async def coroutine():
    park()


def größe():
    计算()


def 计算():
    sorted([1], key=park)


def recurse(depth):
    return recurse(depth - 1) if depth else park()


def through_qsort():
    compare = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)(park)
    ctypes.CDLL(None).qsort((ctypes.c_int * 2)(), 2, 4, compare)


def in_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()


def in_child():
    if os.fork() == 0:
        park()
        os._exit(0)
    os.wait()


def blocked():
    park()
    # The interpreter calls `__init__` in another way once it has done so often.
    for count in range(200):
        Parked(count == 199)
    list(generator())
    asyncio.run(coroutine())
    größe()
    recurse(200)
    in_thread(park)
    in_thread(größe)
    in_child()
    in_thread(in_child)
    # The lines jump far forward and back.
    exec("def far():\n  len([" + "\n" * 700 + "park(),\n" + "\n" * 300 + "]) + park()\nfar()", {"park": park})  # noqa: S102
    # Each function is freed, and the next is likely to get its address.
    for number in range(20):
        names = {"os": os, "report": report}
        exec(f"def made_{number:02}(): report() or os.read(0, 1)", names)  # noqa: S102
        names.pop(f"made_{number:02}")()


def left(number):
    return left_leaf(number) + 1


def left_leaf(number):
    return number * number % 7


def right(count):
    for number in range(count):
        yield number * number % 5


def busy():
    report()
    while True:
        for number in range(50):
            left(number)
        sum(right(50))


def limits():
    # With this function, `park` and the module, these stacks have 504 and 513 frames.
    for depth in (500, 509):
        recurse(depth)


globals()[sys.argv[1]]()
