"""Seats a batch's decodes anew. Python runs these loops on lists, and numba on arrays.

Lengths and loads are whole numbers held in floats, so both forms find the same seating.
A seating gives each position an index into the ascending lengths.
"""

from heapq import heapify, heappop, heapreplace

from tilefwk.split import Loop
from tilefwk.split.geometry import Words
from tilefwk.split.loops import zeros

# A seat's words: where its positions lie in `members`, and in `cores` those that it loads more
# than the least; the most rows by which it does; and the seat that `topped_up` fills in this turn.
FIRST_MEMBER, END_MEMBER, FIRST_CORE, END_CORE, HEIGHT, FILLED = range(6)
SEAT_WORDS = 6


def _best_seating(
    seats: Words,
    members: Words,
    cores: Words,
    rows: Words,
    overlap: bool,
    keys: Words,
    ranked: Words,
    loads: Words,
    weights: Words,
    tops_up: bool,
) -> tuple[Words, Words, float]:
    """For each position, the one whose request it takes; then the cores' loads, and their cost.

    `rows` has each seat's rows on each core, and `overlap` says whether seats share cores.
    `ranked` lists the positions by their `keys`.
    """
    lengths, given = [keys[position] for position in ranked], zeros(len(keys))
    for rank in range(len(keys)):
        given[ranked[rank]] = rank
    fixed = with_seated(loads, -1.0, seats, members, rows, lengths, given)
    starts = [top_load(seats, at, cores, fixed) for at in range(0, len(seats), SEAT_WORDS)]
    tops = starts.copy()
    offers = [balanced(seats, members, cores, lengths, tops, fixed[:0])]
    if tops_up:
        offers.append(topped_up(seats, members, lengths, starts, max(tops)))
    if overlap:
        offers.append(balanced(seats, members, cores, lengths, starts, fixed.copy()))
    best, cost = given, cost_of(loads, weights)
    for seating in offers:
        offered = with_seated(fixed, 1.0, seats, members, rows, lengths, seating)
        offered_cost = cost_of(offered, weights)
        if offered_cost < cost:
            best, loads, cost = seating, offered, offered_cost
    for position in range(len(keys)):
        best[position] = ranked[best[position]]
    return best, loads, cost


def cost_of(loads: Words, weights: Words) -> float:
    """The loads, lightest first, times the weights. numba takes seconds to compile a `sort`."""
    ascending, cost = loads.copy(), 0.0
    for core in range(1, len(loads)):
        at = core
        while at > 0 and ascending[at - 1] > loads[core]:
            ascending[at], at = ascending[at - 1], at - 1
        ascending[at] = loads[core]
    for core in range(len(loads)):
        cost += ascending[core] * weights[core]
    return cost


def with_seated(
    loads: Words,
    sign: float,
    seats: Words,
    members: Words,
    rows: Words,
    lengths: list[float],
    seating: Words,
) -> Words:
    """The loads with this seating's keys added, or taken off."""
    loads = loads.copy()
    for seat in range(len(seats) // SEAT_WORDS):
        at, keys = seat * SEAT_WORDS, 0.0
        for member in range(seats[at + FIRST_MEMBER], seats[at + END_MEMBER]):
            keys += sign * lengths[seating[members[member]]]
        for core in range(len(loads)):
            loads[core] += keys * rows[seat * len(loads) + core]
    return loads


def top_load(seats: Words, at: int, cores: Words, loads: Words) -> float:
    top = 0.0
    for index in range(seats[at + FIRST_CORE], seats[at + END_CORE]):
        top = max(top, loads[cores[index]])
    return top


def balanced(
    seats: Words,
    members: Words,
    cores: Words,
    lengths: list[float],
    tops: list[float],
    loads: Words,
) -> Words:
    """Longest first, each to the free seat whose load in `tops` is least, adding to that.

    Given the cores' `loads`, a seat also counts what the seats that overlap it have taken.
    Seats that spread a request over more cores, as the packed path's tail does, fill first.
    """
    heap = [
        (seats[at + HEIGHT], tops[at // SEAT_WORDS], size(seats, at), at)
        for at in range(0, len(seats), SEAT_WORDS)
    ]
    heapify(heap)
    seating, taken, rank = zeros(len(lengths)), zeros(len(tops)), len(lengths) - 1
    while heap:
        height, top, count, at = heap[0]
        seat, added = at // SEAT_WORDS, height * lengths[rank]
        if len(loads):
            now = top_load(seats, at, cores, loads)
            if now > top:
                heapreplace(heap, (height, now, count, at))
                continue
            for index in range(seats[at + FIRST_CORE], seats[at + END_CORE]):
                loads[cores[index]] += added
        seating[members[seats[at + FIRST_MEMBER] + taken[seat]]], rank = rank, rank - 1
        taken[seat] += 1
        if taken[seat] < count:
            heapreplace(heap, (height, top + added, count, at))
        else:
            tops[seat] = top + added
            heappop(heap)
    return seating


def topped_up(
    seats: Words, members: Words, lengths: list[float], starts: list[float], ceiling: float
) -> Words:
    """Fill seat after seat up to the ceiling, the largest first, which leaves the last light.

    A core that ends early leaves its share of the memory's bandwidth to the others.
    """
    seating, left = zeros(len(lengths)), list(range(len(lengths)))
    for turn in range(0, len(seats), SEAT_WORDS):
        seat = seats[turn + FILLED]
        at = seat * SEAT_WORDS
        unfilled = size(seats, at)  # the shortest requests are held back for these
        room = (ceiling - starts[seat]) // max(seats[at + HEIGHT], 1)
        for index in range(unfilled):
            room -= lengths[left[index]]
        for member in range(seats[at + FIRST_MEMBER], seats[at + END_MEMBER]):
            unfilled -= 1
            room += lengths[left[unfilled]]
            fitting, beyond = unfilled, len(left)
            while beyond - fitting > 1:
                middle = (fitting + beyond) >> 1
                if lengths[left[middle]] <= room:
                    fitting = middle
                else:
                    beyond = middle
            seating[members[member]] = rank = left.pop(fitting)
            room -= lengths[rank]
    return seating


def size(seats: Words, at: int) -> int:
    return int(seats[at + END_MEMBER] - seats[at + FIRST_MEMBER])


_HELPERS = (cost_of, with_seated, top_load, balanced, topped_up, size)
best_seating = Loop(_best_seating, _HELPERS)
