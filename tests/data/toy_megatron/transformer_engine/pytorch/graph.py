"""The place from which Megatron takes TE's function. Here it runs on emulated graphs."""

from gradcheck_harness.devices.emulation.loader import te_function
from gradcheck_harness.sources.files import resolve

make_graphed_callables = te_function(resolve("2.21.0"))
