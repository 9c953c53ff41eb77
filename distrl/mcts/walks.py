"""Every walk through a `BatchedTree`, compiled. `tests/support/naive_search.py` is their plain twin."""

import math
from typing import Any, NamedTuple

import numpy as np

from distrl.core.jit import kernel
from distrl.core.search import NOWHERE
from distrl.core.specs import Array
from distrl.mcts.tree import BatchedTree

_GUMBEL_VISITS = 50.0  # the paper's c_visit
_LEAST_PRIOR = 1e-30  # so that its logarithm is finite
_WIDENING = 0.75  # an action with several outcomes keeps its visits to this power of them

Record = Any  # one element of a forest's array


class Rule(NamedTuple):
    is_gumbel: bool
    weight: float  # PUCT's on the prior, or Gumbel's on values
    root_weight: float  # Gumbel's, at the root
    gamma: float
    spread: float  # of all possible values; 0 if unknown, for the spread that each root has seen


class Leaves(NamedTuple):
    logits: Array  # [row, action or more] float32
    legal: Array  # [row, action]
    value: Array  # [row] float64, for the side to move
    reward: Array  # [row] float64
    side: Array  # [row] float64


@kernel
def _unit(tree: Record, rule: Rule) -> float:
    """The factor that makes differences of values independent of the rewards' scale."""
    spread = rule.spread if rule.spread else tree.high - tree.low
    return 1.0 / spread if spread > 1e-9 * abs(tree.high) or rule.spread else 0.0


@kernel
def _back_up(tree: Record, nodes: Array, edges: Array, place: int, gamma: float) -> None:
    node = nodes[place]
    value = node.value
    while node.parent != NOWHERE:
        node.visits += 1
        node.total += value
        value = node.reward + gamma * value
        edge = edges[node.parent, node.slot]
        edge.visits += 1
        edge.total += value
        node = nodes[node.parent]
    if node.visits == 0:
        node.value = tree.low = tree.high = value
    node.visits += 1
    node.total += value
    tree.low, tree.high = min(tree.low, value), max(tree.high, value)


@kernel
def _branch(node: Record, edges: Array, place: int, logits: Array, legal: Array, row: int) -> None:
    """An edge for each legal action, with the softmax over those as its prior."""
    width, highest, total = 0, -np.inf, 0.0
    for action in range(legal.shape[1]):
        if legal[row, action]:
            edge = edges[place, width]
            edge.action, edge.child, edge.visits, edge.total = action, NOWHERE, 0, 0.0
            highest = max(highest, logits[row, action])
            width += 1
    for slot in range(width):
        edge = edges[place, slot]
        edge.prior = math.exp(np.float32(logits[row, edge.action] - highest))
        total += edge.prior
    scale = 1 / total
    for slot in range(width):
        edges[place, slot].prior = max(edges[place, slot].prior * scale, _LEAST_PRIOR)
    node.width = width


@kernel
def _puct(
    node: Record, edges: Array, place: int, options: Array, tree: int, unit: float, weight: float
) -> int:
    """An action that has not been tried is taken to be worth its node's mean."""
    visits = max(node.visits, 1)
    mean, urge, unit = node.total / visits, weight * math.sqrt(visits), unit * node.side
    best, highest = 0, -np.inf
    for slot in range(node.width):
        edge = edges[place, slot]
        prior = options[tree, slot].prior if node.parent == NOWHERE else edge.prior
        # Q + U over one denominator, and with no branch to mispredict.
        tried, damping = max(edge.visits, 1), 1.0 + edge.visits
        gain = (edge.total - mean * edge.visits) * unit
        score = (gain * damping + urge * prior * tried) / (tried * damping)
        best, highest = best + (score > highest) * (slot - best), max(highest, score)
    return best


@kernel
def _improve(node: Record, edges: Array, place: int, unit: float, work: Array) -> int:
    """Fills `work` [3, slot] with the completed values, the logits' gains and the improved policy.

    Returns the sum of the edges' visits.
    """
    visits, most, mass, mixed = 0, 0, 0.0, 0.0
    for slot in range(node.width):
        edge = edges[place, slot]
        if edge.visits:
            work[0, slot] = edge.total / edge.visits
            visits, most = visits + edge.visits, max(most, edge.visits)
            mass, mixed = mass + edge.prior, mixed + edge.prior * work[0, slot]
    mixed = (node.value + visits * mixed / mass) / (1 + visits) if visits else node.value
    unit, highest, total = unit * node.side * (_GUMBEL_VISITS + most), -np.inf, 0.0
    for slot in range(node.width):
        if not edges[place, slot].visits:
            work[0, slot] = mixed
        work[1, slot] = (work[0, slot] - mixed) * unit
        highest = max(highest, work[1, slot])
    for slot in range(node.width):
        work[2, slot] = edges[place, slot].prior * math.exp(np.float32(work[1, slot] - highest))
        total += work[2, slot]
    for slot in range(node.width):
        work[2, slot] /= total
    return visits


@kernel
def _most_neglected(node: Record, edges: Array, place: int, visits: int, work: Array) -> int:
    """Below the root, Gumbel search makes the visits follow the improved policy."""
    best, highest = 0, -np.inf
    for slot in range(node.width):
        score = work[2, slot] * (1 + visits) - edges[place, slot].visits
        if score > highest:
            best, highest = slot, score
    return best


@kernel
def _best_left(node: Record, options: Array, tree: int, visits: int, work: Array) -> int:
    """Among the root's actions that have had `visits` in this search."""
    best, highest = 0, -np.inf
    for slot in range(node.width):
        score = options[tree, slot].prior + work[1, slot]
        if options[tree, slot].visits == visits and score > highest:
            best, highest = slot, score
    return best


@kernel
def _outcome(edge: Record, nodes: Array) -> int:
    """Progressive widening: the least visited outcome drawn so far, or `NOWHERE` if another is due."""
    least, count, place = edge.child, 0, edge.child
    while place != NOWHERE:
        if nodes[place].visits < nodes[least].visits:
            least = place
        count, place = count + 1, nodes[place].sibling
    return least if count >= (edge.visits + 1) ** _WIDENING else NOWHERE


@kernel
def plant(forest: BatchedTree, rule: Rule, roots: Leaves, noise: Array, share: float) -> None:
    """Starts a search in the first trees. A root's value may be NaN: its first simulation then gives it."""
    trees, places, options, nodes, edges = forest
    for index in range(len(roots.side)):
        tree, place = trees[index], places[index, 0]
        root = nodes[place]
        root.parent = NOWHERE
        if tree.used:
            tree.low = tree.high = root.total / root.visits
        else:
            tree.used, tree.low, tree.high = 1, 0.0, 0.0
            root.side, root.visits, root.total, root.value = roots.side[index], 0, 0.0, 0.0
            _branch(root, edges, place, roots.logits, roots.legal, index)
            if not math.isnan(roots.value[index]):
                root.value = roots.value[index] * root.side
                _back_up(tree, nodes, edges, place, rule.gamma)
        noise_total = 0.0
        for slot in range(root.width):
            noise_total += noise[index, slot]
        for slot in range(root.width):
            edge, option = edges[place, slot], options[index, slot]
            option.visits = 0
            if rule.is_gumbel:
                option.prior = math.log(edge.prior) + noise[index, slot]
            elif noise_total:
                option.prior = (1 - share) * edge.prior + share * noise[index, slot] / noise_total
            else:
                option.prior = edge.prior
            if edge.visits:
                value = edge.total / edge.visits
                tree.low, tree.high = min(tree.low, value), max(tree.high, value)


@kernel
def descend(
    forest: BatchedTree, rule: Rule, start: int, stop: int, halving: Array, is_random: bool, steps: Array
) -> int:
    """One simulation in each tree from `start` to `stop`. `halving` is its column of the table.

    Fills `steps` [3, row] with the source, action and target of those that need a new state, and returns
    their number. The others met the end of the game, and are backed up already.
    """
    trees, places, options, nodes, edges = forest
    work, rows = np.empty((3, edges.shape[1])), 0
    for index in range(start, stop):
        tree, place = trees[index], places[index, 0]
        unit = _unit(tree, rule)
        while nodes[place].side:
            node = nodes[place]
            if not rule.is_gumbel:
                slot = _puct(node, edges, place, options, index, unit, rule.weight)
            else:
                weight = rule.root_weight if node.parent == NOWHERE else rule.weight
                visits = _improve(node, edges, place, unit * weight, work)
                if node.parent != NOWHERE:
                    slot = _most_neglected(node, edges, place, visits, work)
                else:
                    slot = _best_left(node, options, index, halving[min(node.width, len(halving) - 1)], work)
                    options[index, slot].visits += 1
            edge = edges[place, slot]
            child = _outcome(edge, nodes) if is_random else edge.child
            if child == NOWHERE:
                child = places[index, tree.used]
                tree.used += 1
                nodes[child].parent, nodes[child].slot, nodes[child].sibling = place, slot, edge.child
                edge.child = child
                steps[0, rows], steps[1, rows], steps[2, rows] = place, edge.action, child
                rows += 1
                break
            place = child
        else:
            _back_up(tree, nodes, edges, place, rule.gamma)
    return rows


@kernel
def expand(forest: BatchedTree, rule: Rule, targets: Array, leaves: Leaves) -> None:
    trees, places, _, nodes, edges = forest
    logits, legal, value, reward, side = leaves
    for row, place in enumerate(targets):
        node = nodes[place]
        node.side, node.reward, node.visits, node.total = side[row], reward[row], 0, 0.0
        node.value, node.width = 0.0, 0
        if node.side:
            node.value = value[row] * node.side
            _branch(node, edges, place, logits, legal, row)
        _back_up(trees[place // places.shape[1]], nodes, edges, place, rule.gamma)


@kernel
def conclude(forest: BatchedTree, rule: Rule, policy: Array, best: Array, value: Array) -> None:
    """For each of the first trees: the improved `policy`, the `best` action, and the root's `value`."""
    trees, places, options, nodes, edges = forest
    work = np.empty((3, edges.shape[1]))
    for index in range(len(best)):
        place = places[index, 0]
        root, chosen = nodes[place], 0
        visits = _improve(root, edges, place, _unit(trees[index], rule) * rule.root_weight, work)
        if rule.is_gumbel:
            most, value[index] = 0, 0.0
            for slot in range(root.width):
                most = max(most, options[index, slot].visits)
                value[index] += work[2, slot] * work[0, slot]
            chosen = _best_left(root, options, index, most, work)
        else:
            for slot in range(root.width):
                work[2, slot] = edges[place, slot].visits / visits
                lead = edges[place, slot].visits - edges[place, chosen].visits
                if lead > 0 or (lead == 0 and work[1, slot] > work[1, chosen]):
                    chosen = slot
            value[index] = work[0, chosen]
        best[index] = edges[place, chosen].action
        for slot in range(root.width):
            policy[index, edges[place, slot].action] = work[2, slot]


@kernel
def find_children(forest: BatchedTree, actions: Array, children: Array) -> None:
    _, places, _, nodes, edges = forest
    for index, action in enumerate(actions):
        place, children[index] = places[index, 0], NOWHERE
        for slot in range(nodes[place].width):
            if edges[place, slot].action == action:
                children[index] = edges[place, slot].child


@kernel
def reroot(forest: BatchedTree, roots: Array, most: int) -> None:
    """Keeps the `most` nodes nearest to each new root. An edge that loses its child keeps its figures."""
    trees, places, _, nodes, edges = forest
    capacity = places.shape[1]
    for index, root in enumerate(roots):
        trees[index].used = 0
        if root == NOWHERE or not nodes[root].side:
            continue
        is_kept, kept, done = np.zeros(capacity, np.bool_), 1, 0
        places[index, 0] = root
        while done < kept:
            place, done = places[index, done], done + 1
            is_kept[place - index * capacity] = True
            for slot in range(nodes[place].width):
                edge = edges[place, slot]
                if kept == most:
                    edge.child = NOWHERE
                elif edge.child != NOWHERE:
                    places[index, kept] = edge.child
                    kept += 1
        trees[index].used = kept
        for offset in range(capacity):
            if not is_kept[offset]:
                places[index, kept] = index * capacity + offset
                kept += 1
