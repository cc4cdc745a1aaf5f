"""The standard passes that run after a graph has been rewritten."""

import onnx_ir as ir
from onnx_ir.passes import common as passes

_CLEANUP_PASSES = (
    passes.IdentityEliminationPass,
    passes.RemoveUnusedNodesPass,
    passes.CommonSubexpressionEliminationPass,  # every layer builds the same attention mask
    passes.RemoveUnusedOpsetsPass,
    passes.NameFixPass,
)


def run_cleanup_passes(model: ir.Model) -> None:
    """Sort the graph topologically, remove unused and duplicate nodes, and make all names unique."""
    model.graph.sort()
    for pass_class in _CLEANUP_PASSES:
        pass_class()(model)
