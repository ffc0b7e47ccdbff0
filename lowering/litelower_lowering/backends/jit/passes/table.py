"""The entries of a table of calls that are not kernels, and how they are laid out."""

RUN, SERVE, FORK = "run", "serve", "fork_tasks"
SLIDE, BRANCH, NOTHING, COUNT_DOWN = "slide", "branch", "nothing", "count_down"
FUNCTIONS = (RUN, SERVE, FORK, SLIDE, BRANCH, NOTHING, COUNT_DOWN)
MAILBOXES = "mailboxes"

STOP_BYTES = 16  # an entry with no function; `run` returns its address
TASKS = 4  # the word of a fork entry at which its tasks begin, each with a spare word
