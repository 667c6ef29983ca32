from hypothesis import strategies as st

from tilefwk.cache.blobs import CoreType, Task


@st.composite
def task_graphs(draw):
    """DAGs in which task i runs program i. Many tasks share a long successor list."""
    count = draw(st.integers(1, 24))
    tasks = []
    for index in range(count):
        later = range(index + 1, count)
        successors = draw(st.sampled_from([later[:0], later[:1], later[1::3], later[-10:]]))
        core_type = draw(st.sampled_from([CoreType.AIV, CoreType.AIC]))
        tasks.append(Task(core_type, index, tuple(successors)))
    return tasks
