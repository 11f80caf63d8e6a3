import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from rushlight.storage.liveness import Access, Branch, Loop, lifetimes
from rushlight.storage.moves import sequence_moves
from rushlight.storage.packing import Block, pack
from rushlight.storage.sharing import Obstacle, Sharing

seeded = settings(derandomize=True, deadline=None, database=None)


def obstacle(records, first, second, **options):
    conflict = Sharing(records, **options).join(first, second)
    return conflict and conflict.obstacle


def test_a_write_may_reuse_what_it_reads_only_at_the_same_place():
    start = Access(writes=("a",))
    assert obstacle([start, Access(aligned=("a",), writes=("b",))], "a", "b") is None
    assert obstacle([start, Access(reads=("a",), writes=("b",))], "a", "b") is Obstacle.BOTH_LIVE


def test_a_later_read_forbids_reuse_and_is_named():
    steps = [Access(writes=("a",)), Access(aligned=("a",), writes=("b",)), Access(reads=("a", "b"))]
    assert Sharing(steps).join("a", "b").step == 2


def test_a_result_is_read_after_the_last_step():
    steps = [Access(writes=("a",)), Access(aligned=("a",), writes=("b",))]
    assert obstacle(steps, "a", "b", results=["a"]) is Obstacle.BOTH_LIVE


def test_exclusive_arms_do_not_conflict():
    arms = ([Access(aligned=("a",), writes=("b",))], [Access(reads=("a",))])
    assert obstacle([Access(writes=("a",)), Branch(arms)], "a", "b") is None


def test_inside_a_loop_neither_order_nor_exclusivity_protects_an_outer_value():
    arms = ([Access(aligned=("a",), writes=("b",))], [])
    steps = [Access(writes=("a",)), Loop([], [Branch(arms)])]
    assert obstacle(steps, "a", "b") is Obstacle.BOTH_LIVE


def test_what_a_loop_test_needs_lives_through_the_body():
    steps = [Access(writes=("a",)), Loop([Access(reads=("a",))], [Access(writes=("b",))])]
    assert lifetimes(steps) == {"a": [(1, 6)], "b": [(5, 6)]}


def test_memory_of_the_caller_is_never_merged_or_overwritten():
    steps = [Access(aligned=("a",), writes=("b",))]
    assert obstacle(steps, "a", "b", read_only=["a"]) is Obstacle.READ_ONLY
    assert obstacle(steps, "a", "b", fixed=["a", "b"]) is Obstacle.BOTH_FIXED
    sharing = Sharing(steps, fixed=["b"])
    assert sharing.join("a", "b") is None
    assert sharing.owner("a") == "b"


def test_a_group_conflicts_through_any_of_its_members():
    steps = [
        Access(writes=("a",)),
        Access(aligned=("a",), writes=("b",)),
        Access(writes=("c",)),
        Access(reads=("b", "c")),
    ]
    sharing = Sharing(steps)
    assert sharing.join("a", "b") is None
    assert sharing.join("a", "c").obstacle is Obstacle.BOTH_LIVE


def test_every_parallel_move_of_four_places_is_sequenced_with_one_temporary_a_cycle():
    for sources in itertools.product(range(4), repeat=4):
        memory, temporaries = {place: place for place in range(4)}, []

        def temporary(place, made=temporaries):
            made.append(place)
            return f"saved {place}"

        for destination, source in sequence_moves(enumerate(sources), temporary):
            memory[destination] = memory[source]
        assert tuple(memory[place] for place in range(4)) == sources
        orbits = (
            [*itertools.accumulate(range(8), lambda p, _, s=sources: s[p], initial=n)]
            for n in range(4)
        )
        cycles = {frozenset(orbit[4:]) for orbit in orbits}
        assert len(temporaries) == sum(len(cycle) > 1 for cycle in cycles)


blocks = st.builds(
    lambda size, alignment, start, length: Block(size, alignment, [(start, start + length)]),
    st.integers(1, 100),
    st.sampled_from([1, 4, 16]),
    st.integers(0, 20),
    st.integers(1, 10),
)


@settings(seeded, max_examples=25)
@given(st.lists(blocks, max_size=10))
def test_blocks_that_live_together_never_overlap(blocks):
    packing = pack(blocks)
    placed = list(zip(blocks, packing.offsets, strict=True))
    assert all(at % b.alignment == 0 and at + b.size <= packing.size for b, at in placed)
    assert packing.bound <= packing.size
    for (a, at), (b, other) in itertools.combinations(placed, 2):
        together = a.spans[0][0] < b.spans[0][1] and b.spans[0][0] < a.spans[0][1]
        assert not together or at + a.size <= other or other + b.size <= at


def test_a_chain_packs_to_its_bound():
    sizes = [4, 6, 3, 7, 2, 8, 1, 5]
    packing = pack([Block(size, 1, [(n, n + 2)]) for n, size in enumerate(sizes)])
    assert packing.size == packing.bound == 10
