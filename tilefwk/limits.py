"""Limits on input, well above real use. Past them tilefwk refuses at once instead of hanging."""

MAX_PROFILE_BYTES = 2 * 2**30  # a million profile rows take about 350 MB
MAX_WORKLOAD_BYTES = 32 * 2**20
MAX_OPS = 100_000
MAX_COUNT = 10**12
MAX_RANK = 8  # CANN's own limit
MAX_ELEMENTS = 2**40  # in one tensor; keeps byte counts far inside int64
MAX_SEQUENCE_TOKENS = 2**24
MAX_BATCH = 2**16
MAX_GRAPH_NODES = 2_000
MAX_NESTING = 32
MAX_YAML_ALIAS_NODES = 1_000_000  # nodes that aliases may expand to
MAX_EXECUTED_ELEMENTS = 2**25  # inputs plus outputs of a kernel that is run in NumPy
MAX_SEARCH_EVALUATIONS = 10_000_000  # a search keeps every candidate that it timed in memory
MAX_SEARCH_TRIALS = 100_000
MAX_HEADS = 1024  # of attention
MAX_SPLIT_ROWS = 2**23  # rows of one head's grid, over all requests; 600 MB in the splitter
MAX_SPLIT_CORES = 256
MAX_SPLIT_ROW_HEIGHT = 2**16
MAX_WORKLOAD_VALUES = 3_000_000  # in one YAML or JSON file; an op has about ten
MAX_LINE_CHARACTERS = 2**21  # of a profile or log; holds the lengths of the largest batch
MAX_GOLDEN_TILES = 4_000_000  # tile shapes in one case; a 248 KiB UB holds under a million
