"""Runs numba-cuda's own tests of kernel results. docs/emulator.md gives the command and the outcome."""

import unittest

import softwarp.device.lowering  # noqa: F401  (it lets Numba compile under NumPy 2.5)

MODULES = """atomics boolean casting constmem cooperative_groups frexp_ldexp intrinsics localmem math matmul minmax powi
    sm sync warp_ops""".split()
GRID_GROUP_EXAMPLES = "cg", "laplace", "sessionize"
SKIPPED_TEST = "test_issue_9229"  # it launches more than 2^32 threads


class FilteringLoader(unittest.TestLoader):
    def getTestCaseNames(self, test_case):
        return [name for name in super().getTestCaseNames(test_case) if name != SKIPPED_TEST]


if __name__ == "__main__":
    names = [f"numba.cuda.tests.cudapy.test_{module}" for module in MODULES]
    names += [f"numba.cuda.tests.doc_examples.test_{example}" for example in GRID_GROUP_EXAMPLES]
    unittest.main(module=None, argv=[__file__, *names], testLoader=FilteringLoader())
