"""The steps of a tree search, compiled with numba: select a leaf, expand it, and back up its value.

`tests/support/naive_search.py` is the same search in plain Python, and the tests compare the two.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from distrl.core.imports import kernel
from distrl.core.search import NO_NODE
from distrl.core.specs import Array
from distrl.mcts.tree import BatchedTree, Leaves

_C_VISIT = 50.0  # from the Gumbel paper
_MIN_PRIOR = 1e-30  # so that its logarithm is finite
_WIDENING = 0.75  # a random action with n visits has about n to this power outcomes

# The rows of the scratch array `work` [3, slot], in which `_improve_policy` leaves its results.
_Q, _SIGMA, _POLICY = range(3)

Record = Any  # one element of a structured array in a `BatchedTree`


class SelectionRule(NamedTuple):
    is_gumbel: bool
    weight: float  # PUCT: of the prior. Gumbel: of the values (the paper's c_scale)
    root_weight: float  # Gumbel's weight at the root
    gamma: float
    value_range: float  # 0 if unknown; then each tree uses the range that its root has seen


@kernel
def _value_scale(tree: Record, rule: SelectionRule) -> float:
    """The factor that makes differences between values independent of the scale of the rewards."""
    if rule.value_range:
        return 1.0 / rule.value_range
    seen_range = tree.high - tree.low
    return 1.0 / seen_range if seen_range > 1e-9 * abs(tree.high) else 0.0


@kernel
def _back_up(tree: Record, nodes: Array, edges: Array, node_id: int, gamma: float) -> None:
    """Adds a leaf's value, discounted along the way, to every node and edge up to the root."""
    node = nodes[node_id]
    value = node.value
    while node.parent != NO_NODE:
        node.visits += 1
        node.value_sum += value
        value = node.reward + gamma * value
        edge = edges[node.parent, node.slot]
        edge.visits += 1
        edge.value_sum += value
        node = nodes[node.parent]
    if node.visits == 0:
        node.value = tree.low = tree.high = value
    node.visits += 1
    node.value_sum += value
    tree.low, tree.high = min(tree.low, value), max(tree.high, value)


@kernel
def _add_edges(node: Record, edges: Array, node_id: int, logits: Array, legal: Array, row: int) -> None:
    """Gives a node an edge for each legal action. The prior is the softmax over those actions."""
    width, highest, total = 0, -np.inf, 0.0
    for action in range(legal.shape[1]):
        if legal[row, action]:
            edge = edges[node_id, width]
            edge.action, edge.child, edge.visits, edge.value_sum = action, NO_NODE, 0, 0.0
            highest = max(highest, logits[row, action])
            width += 1
    for slot in range(width):
        edge = edges[node_id, slot]
        edge.prior = math.exp(np.float32(logits[row, edge.action] - highest))
        total += edge.prior
    inverse = 1 / total
    for slot in range(width):
        edges[node_id, slot].prior = max(edges[node_id, slot].prior * inverse, _MIN_PRIOR)
    node.width = width


@kernel
def _select_puct(
    node: Record, edges: Array, node_id: int, root_edges: Array, tree: int, scale: float, weight: float
) -> int:
    """The slot with the highest Q + U. An unvisited action has the node's mean value as its Q."""
    visits = max(node.visits, 1)
    mean, exploration, scale = node.value_sum / visits, weight * math.sqrt(visits), scale * node.side
    best, highest = 0, -np.inf
    for slot in range(node.width):
        edge = edges[node_id, slot]
        prior = root_edges[tree, slot].prior if node.parent == NO_NODE else edge.prior
        # Q + U over a common denominator, written without branches because that is faster.
        tried, damping = max(edge.visits, 1), 1.0 + edge.visits
        gain = (edge.value_sum - mean * edge.visits) * scale
        score = (gain * damping + exploration * prior * tried) / (tried * damping)
        best, highest = best + (score > highest) * (slot - best), max(highest, score)
    return best


@kernel
def _improve_policy(node: Record, edges: Array, node_id: int, scale: float, work: Array) -> int:
    """Fills `work` with the completed Q-values, sigma(Q), and the policy softmax(logits + sigma(Q)).

    Returns the total visit count of the node's edges.
    """
    visits, max_visits, visited_prior, v_mix = 0, 0, 0.0, 0.0
    for slot in range(node.width):
        edge = edges[node_id, slot]
        if edge.visits:
            work[_Q, slot] = edge.value_sum / edge.visits
            visits, max_visits = visits + edge.visits, max(max_visits, edge.visits)
            visited_prior, v_mix = visited_prior + edge.prior, v_mix + edge.prior * work[_Q, slot]
    v_mix = (node.value + visits * v_mix / visited_prior) / (1 + visits) if visits else node.value
    scale, highest, total = scale * node.side * (_C_VISIT + max_visits), -np.inf, 0.0
    for slot in range(node.width):
        if not edges[node_id, slot].visits:
            work[_Q, slot] = v_mix
        work[_SIGMA, slot] = (work[_Q, slot] - v_mix) * scale
        highest = max(highest, work[_SIGMA, slot])
    for slot in range(node.width):
        work[_POLICY, slot] = edges[node_id, slot].prior * math.exp(np.float32(work[_SIGMA, slot] - highest))
        total += work[_POLICY, slot]
    for slot in range(node.width):
        work[_POLICY, slot] /= total
    return visits


@kernel
def _select_gumbel_interior(node: Record, edges: Array, node_id: int, visits: int, work: Array) -> int:
    """The slot whose visit count lags furthest behind the improved policy."""
    best, highest = 0, -np.inf
    for slot in range(node.width):
        score = work[_POLICY, slot] * (1 + visits) - edges[node_id, slot].visits
        if score > highest:
            best, highest = slot, score
    return best


@kernel
def _select_gumbel_root(node: Record, root_edges: Array, tree: int, visits: int, work: Array) -> int:
    """The slot with the best noisy score among those that have exactly `visits` in this search."""
    best, highest = 0, -np.inf
    for slot in range(node.width):
        score = root_edges[tree, slot].prior + work[_SIGMA, slot]
        if root_edges[tree, slot].visits == visits and score > highest:
            best, highest = slot, score
    return best


@kernel
def _select_outcome(edge: Record, nodes: Array) -> int:
    """Progressive widening: the least visited outcome, or `NO_NODE` if a new one should be sampled."""
    least, count, node_id = edge.child, 0, edge.child
    while node_id != NO_NODE:
        if nodes[node_id].visits < nodes[least].visits:
            least = node_id
        count, node_id = count + 1, nodes[node_id].sibling
    return least if count >= (edge.visits + 1) ** _WIDENING else NO_NODE


@kernel
def init_roots(
    batch: BatchedTree, rule: SelectionRule, roots: Leaves, noise: Array, noise_share: float
) -> None:
    """Starts a search in the first trees. If a root's value is NaN, its first simulation provides one."""
    trees, node_ids, root_edges, nodes, edges = batch
    for index in range(len(roots.side)):
        tree, node_id = trees[index], node_ids[index, 0]
        root = nodes[node_id]
        root.parent = NO_NODE
        if tree.used:
            tree.low = tree.high = root.value_sum / root.visits
        else:
            tree.used, tree.low, tree.high = 1, 0.0, 0.0
            root.side, root.visits, root.value_sum, root.value = roots.side[index], 0, 0.0, 0.0
            _add_edges(root, edges, node_id, roots.logits, roots.legal, index)
            if not math.isnan(roots.value[index]):
                root.value = roots.value[index] * root.side
                _back_up(tree, nodes, edges, node_id, rule.gamma)
        noise_total = 0.0
        for slot in range(root.width):
            noise_total += noise[index, slot]
        for slot in range(root.width):
            edge, root_edge = edges[node_id, slot], root_edges[index, slot]
            root_edge.visits = 0
            if rule.is_gumbel:
                root_edge.prior = math.log(edge.prior) + noise[index, slot]
            elif noise_total:
                from_noise = noise_share * noise[index, slot] / noise_total
                root_edge.prior = (1 - noise_share) * edge.prior + from_noise
            else:
                root_edge.prior = edge.prior
            if edge.visits:
                value = edge.value_sum / edge.visits
                tree.low, tree.high = min(tree.low, value), max(tree.high, value)


@kernel
def select(
    batch: BatchedTree,
    rule: SelectionRule,
    start: int,
    stop: int,
    halving: Array,
    is_random: bool,
    steps: Array,
) -> int:
    """Selects a leaf in each tree from `start` to `stop`. `halving` is a column of `halving_table`.

    Fills `steps` [3, row] with the parent, action and id of each new node, and returns how many there are.
    A simulation that ends at a known terminal node needs no new one, and is backed up here.
    """
    trees, node_ids, root_edges, nodes, edges = batch
    work, rows = np.empty((3, edges.shape[1])), 0
    for index in range(start, stop):
        tree, node_id = trees[index], node_ids[index, 0]
        scale = _value_scale(tree, rule)
        while nodes[node_id].side:
            node = nodes[node_id]
            if not rule.is_gumbel:
                slot = _select_puct(node, edges, node_id, root_edges, index, scale, rule.weight)
            else:
                weight = rule.root_weight if node.parent == NO_NODE else rule.weight
                visits = _improve_policy(node, edges, node_id, scale * weight, work)
                if node.parent != NO_NODE:
                    slot = _select_gumbel_interior(node, edges, node_id, visits, work)
                else:
                    wanted_visits = halving[min(node.width, len(halving) - 1)]
                    slot = _select_gumbel_root(node, root_edges, index, wanted_visits, work)
                    root_edges[index, slot].visits += 1
            edge = edges[node_id, slot]
            child = _select_outcome(edge, nodes) if is_random else edge.child
            if child == NO_NODE:
                child = node_ids[index, tree.used]
                tree.used += 1
                nodes[child].parent, nodes[child].slot, nodes[child].sibling = node_id, slot, edge.child
                edge.child = child
                steps[0, rows], steps[1, rows], steps[2, rows] = node_id, edge.action, child
                rows += 1
                break
            node_id = child
        else:
            _back_up(tree, nodes, edges, node_id, rule.gamma)
    return rows


@kernel
def expand(batch: BatchedTree, rule: SelectionRule, targets: Array, leaves: Leaves) -> None:
    """Fills in the new nodes `targets` [row] from their evaluations, and backs up their values."""
    trees, node_ids, _, nodes, edges = batch
    logits, legal, value, reward, side = leaves
    for row, node_id in enumerate(targets):
        node = nodes[node_id]
        node.side, node.reward, node.visits, node.value_sum = side[row], reward[row], 0, 0.0
        node.value, node.width = 0.0, 0
        if node.side:
            node.value = value[row] * node.side
            _add_edges(node, edges, node_id, logits, legal, row)
        _back_up(trees[node_id // node_ids.shape[1]], nodes, edges, node_id, rule.gamma)


@kernel
def summarize(batch: BatchedTree, rule: SelectionRule, policy: Array, best: Array, value: Array) -> None:
    """Fills the arrays of a `SearchOutput` from the roots of the first trees."""
    trees, node_ids, root_edges, nodes, edges = batch
    work = np.empty((3, edges.shape[1]))
    for index in range(len(best)):
        node_id = node_ids[index, 0]
        root, chosen = nodes[node_id], 0
        scale = _value_scale(trees[index], rule) * rule.root_weight
        visits = _improve_policy(root, edges, node_id, scale, work)
        if rule.is_gumbel:
            max_visits, value[index] = 0, 0.0
            for slot in range(root.width):
                max_visits = max(max_visits, root_edges[index, slot].visits)
                value[index] += work[_POLICY, slot] * work[_Q, slot]
            chosen = _select_gumbel_root(root, root_edges, index, max_visits, work)
        else:
            for slot in range(root.width):
                work[_POLICY, slot] = edges[node_id, slot].visits / visits
                lead = edges[node_id, slot].visits - edges[node_id, chosen].visits
                if lead > 0 or (lead == 0 and work[_SIGMA, slot] > work[_SIGMA, chosen]):
                    chosen = slot
            value[index] = work[_Q, chosen]
        best[index] = edges[node_id, chosen].action
        for slot in range(root.width):
            policy[index, edges[node_id, slot].action] = work[_POLICY, slot]


@kernel
def find_children(batch: BatchedTree, actions: Array, children: Array) -> None:
    """Fills `children` [tree] with the node that each root's action leads to, or `NO_NODE`."""
    _, node_ids, _, nodes, edges = batch
    for index, action in enumerate(actions):
        node_id, children[index] = node_ids[index, 0], NO_NODE
        for slot in range(nodes[node_id].width):
            if edges[node_id, slot].action == action:
                children[index] = edges[node_id, slot].child


@kernel
def reroot(batch: BatchedTree, roots: Array, max_nodes: int) -> None:
    """Keeps the `max_nodes` nearest to each new root. An edge that loses its child keeps its statistics."""
    trees, node_ids, _, nodes, edges = batch
    capacity = node_ids.shape[1]
    for index, root in enumerate(roots):
        trees[index].used = 0
        if root == NO_NODE or not nodes[root].side:
            continue
        is_kept, kept, done = np.zeros(capacity, np.bool_), 1, 0
        node_ids[index, 0] = root
        while done < kept:
            node_id, done = node_ids[index, done], done + 1
            is_kept[node_id - index * capacity] = True
            for slot in range(nodes[node_id].width):
                edge = edges[node_id, slot]
                if kept == max_nodes:
                    edge.child = NO_NODE
                elif edge.child != NO_NODE:
                    node_ids[index, kept] = edge.child
                    kept += 1
        trees[index].used = kept
        for offset in range(capacity):
            if not is_kept[offset]:
                node_ids[index, kept] = index * capacity + offset
                kept += 1
