"""Pruning of a full tree: removal of the leaves that no recent row has reached."""

from streamens.jit.arrays import Float32Array, Int64Array, StructuredArray
from streamens.jit.compilation import jit_inline, jit_noinline


@jit_noinline
def prune_stale_leaves(
    nodes: StructuredArray,
    details: StructuredArray,
    class_probabilities: Float32Array,
    n_nodes: int,
    cutoff_step: int,
    new_indices: Int64Array,
) -> int:
    """Remove the leaves whose last row precedes `cutoff_step`, and return the new node count.

    nodes, details : NODE_DTYPE and DETAIL_DTYPE (nodes,). One tree, compacted in place.
    class_probabilities : float32 (nodes, 2, classes). Compacted in place.
    new_indices : int64 (nodes,). Scratch.
    """
    # Bottom-up, replace each split that has a stale child by its other child.
    for node in range(n_nodes - 1, -1, -1):
        left = int(nodes[node].left_child)
        if left:
            older = (
                left if details[left].last_row_end < details[left + 1].last_row_end else left + 1
            )
            newer = 2 * left + 1 - older
            details[node].last_row_end = details[newer].last_row_end
            if details[older].last_row_end <= cutoff_step:
                _copy_node(nodes, details, class_probabilities, newer, node)

    # Assign consecutive indices and new depths to the nodes that are still reachable.
    new_indices[:n_nodes] = -1
    new_indices[0] = details[0].depth = 0
    n_kept = 0
    for node in range(n_nodes):
        if new_indices[node] < 0:
            continue
        new_indices[node] = n_kept
        n_kept += 1
        left = int(nodes[node].left_child)
        if left:
            new_indices[left] = new_indices[left + 1] = 0
            details[left].depth = details[left + 1].depth = details[node].depth + 1

    for node in range(n_nodes):
        if new_indices[node] >= 0:
            nodes[node].left_child = new_indices[nodes[node].left_child]
            _copy_node(nodes, details, class_probabilities, node, new_indices[node])
    return n_kept


@jit_inline
def _copy_node(
    nodes: StructuredArray,
    details: StructuredArray,
    class_probabilities: Float32Array,
    source: int,
    target: int,
) -> None:
    nodes[target] = nodes[source]
    details[target] = details[source]
    for decay_index in range(class_probabilities.shape[1]):
        for label in range(class_probabilities.shape[2]):
            class_probabilities[target, decay_index, label] = class_probabilities[
                source, decay_index, label
            ]
