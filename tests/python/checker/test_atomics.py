"""What a wait acquires of random atomics, against a search through all their orders."""

import operator
import random

import numpy as np
import pytest
from pe_checks import launch

import tilewire as ct
from tilewire import comm

PES, STEPS = 4, 2
UPDATES = {
    "or": operator.or_,
    "and": operator.and_,
    "xor": operator.xor,
    "max": max,
    "min": min,
    "add": operator.add,
    "xchg": lambda old, new: new,
}
ATOMICS = tuple(getattr(ct, f"atomic_{name}") for name in UPDATES)
CODES = {name: code for code, name in enumerate(UPDATES)}


@ct.kernel
def update_and_read(inbox, flag, out, script, value: int, sender: int, cmp: ct.Constant[str]):
    me = comm.my_pe()
    comm.put(inbox, me, 1, 0)
    for step in range(STEPS):
        for code in ct.static_iter(range(len(ATOMICS))):
            if ct.load(script, (me, step, 0), ()) == code:
                ATOMICS[code](comm.peer(flag, 0), 0, ct.load(script, (me, step, 1), ()))
    if me == 0:
        comm.wait(flag, 0, value, cmp)
        ct.store(out, 0, ct.load(inbox, sender, ()))


def states(initial, scripts):
    """Each value that the flag can have, with how many steps each PE has made by then."""
    found, todo = set(), [(initial, (0,) * PES)]
    while todo:
        value, made = state = todo.pop()
        if state in found:
            continue
        found.add(state)
        for pe, script in enumerate(scripts):
            for name, operand in script[made[pe] :][:1]:
                after = (*made[:pe], made[pe] + 1, *made[pe + 1 :])
                todo.append((UPDATES[name](value, operand), after))
    return found


def random_case(rng, names, steps):
    """A wait that ends in every order, and for each sender whether it can end before that one."""
    while True:
        scripts = [
            [(rng.choice(names), rng.randint(1, 14)) for _ in range(rng.randint(pe > 0, steps))]
            for pe in range(PES)
        ]
        initial, value = rng.choice([0, 15]), rng.randint(0, 15)
        cmp = rng.choice(["eq", "ne", "ge", "gt", "le", "lt"])
        passes = getattr(operator, cmp)
        lengths = tuple(map(len, scripts))
        reached = states(initial, scripts)
        if all(passes(flag, value) for flag, made in reached if made == lengths):
            ends = [made for flag, made in reached if made[0] == lengths[0] and passes(flag, value)]
            races = {pe: any(made[pe] == 0 for made in ends) for pe in range(1, PES)}
            if not all(races.values()):
                return (initial, scripts, value, cmp), races


def is_reported(case, sender, seed):
    initial, scripts, value, cmp = case
    table = np.full((PES, STEPS, 2), -1, np.int32)
    for pe, script in enumerate(scripts):
        for step, (name, operand) in enumerate(script):
            table[pe, step] = CODES[name], operand

    def main(world):
        inbox, flag = world.zeros(PES, ct.int32), world.array(np.int32([initial]))
        out = np.zeros(1, np.int32)
        launch(world, update_and_read, inbox, flag, out, table, value, sender, cmp)

    try:
        comm.run(main, PES, "cpu", check=True, seed=seed)
    except comm.RaceError:
        return True
    return False


@pytest.mark.parametrize("name", ["or", "and", "max", "min"])
def test_a_wait_acquires_just_the_senders_that_it_needs(name):
    rng = random.Random(name)
    for seed in range(1, 31):
        case, races = random_case(rng, [name], 1)
        assert {pe: is_reported(case, pe, seed) for pe in races} == races, (seed, case)


@pytest.mark.parametrize("names", [["xor"], ["or", "and"], ["or", "add"], list(UPDATES)])
def test_no_mix_of_atomics_raises_a_false_alarm(names):
    rng = random.Random(len(names))
    for seed in range(1, 41):
        case, races = random_case(rng, names, STEPS)
        assert not any(is_reported(case, pe, seed) for pe in races if not races[pe]), (seed, case)
