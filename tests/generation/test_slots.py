"""With several steps in flight, which a software adapter never has."""

import pytest

from wgtorch.tasks.generation.cache import Memory, Slot


@pytest.mark.parametrize("finished", [1, 2, 3])
def test_an_interrupted_prompt_goes_on_from_a_snapshot_that_no_later_step_overwrote(finished):
    prompt, slot = list(range(12)), Slot(0, Memory(chunk=8, recurrent=True))
    slot.begin(prompt)
    rows = [slot.take(count, checkpoint=10) for count in (8, 2, 2)]
    on_the_gpu = {row.target: row.past + row.count for row in rows}
    for row in rows[:finished]:
        slot.confirm(row, prompt)

    reused = slot.begin([*prompt, 0])
    assert on_the_gpu.get(slot.take(1).source, 0) == reused
    assert finished == 1 or reused == 6 + 2 * finished
