"""Makes the prompts: random words for the sweeps, and real tasks for `text`."""

import colorsys
import fnmatch
import inspect
import random
import re
import textwrap

# Common and all of one length, so that each takes the same number of tokens: with most tokenizers, one.
WORDS = """
    able also area back base best body book both call card case city code come copy cost data date days deep
    does done down draw each easy edge even ever face fact fast file find fire five form four free from full
    game give good half hand hard have head help here high hold home hour idea into just keep kind know last
    left life like line list live long look made main make many mean more most move much must name near need
""".split()  # noqa: SIM905
TEXT_CLIENTS = 4
SAMPLED_TEMPERATURE = 0.7
_NGRAM_WORDS = 3

_PASSAGE = (
    "The ferry left the north pier at six, as it had every morning since the bridge was closed. Most of the "
    "passengers were nurses coming off the night shift, and they slept against the windows with their coats "
    "on. A boy carried two crates of leeks for his aunt's stall. Halfway across, the engine coughed and "
    "stopped, and for eleven minutes the boat turned slowly in the current while the mate looked for a "
    "spanner. Nobody complained. Someone opened a flask of tea and passed it along the bench, and an old man "
    "pointed out the chimney of the brickworks where he had started work at fifteen. When the engine caught "
    "again there was a little applause, and then everyone went back to sleep."
)
_SUBJECTS = (
    "a lighthouse keeper who receives a letter meant for someone else",
    "two sisters who inherit a failing orchard",
    "a night train that stops at a station missing from the map",
    "an apprentice baker on the day of a great flood",
    "a translator who finds a mistake in a peace treaty",
)
_QUESTIONS = (
    "Why does the Earth have seasons?",
    "How does a vaccine train the immune system?",
    "What causes inflation, and how do central banks respond to it?",
    "How does a refrigerator keep food cold?",
    "Why did the printing press change Europe so much?",
)


def random_words(seed: str, count: int) -> str:
    """Return random words. With one seed, fewer words are the start of more."""
    return "".join(f" {word}" for word in random.Random(seed).choices(WORDS, k=count))


def tasks(workload: str, turn: int) -> list[str]:
    """Return a message for each client. Each `turn` takes other subjects, so that no one answer decides."""
    if workload == "copy":
        return [f"Repeat the following text exactly, word for word, and add nothing.\n\n{_PASSAGE}"]
    if workload == "edit":
        function = (colorsys.rgb_to_hsv, fnmatch.filter, textwrap.indent, colorsys.hsv_to_rgb)[turn % 4]
        return [
            f"```python\n{inspect.getsource(function)}```\n\nRename the function `{function.__name__}` to "
            "`convert`. Change nothing else, and answer with the whole code."
        ]
    if workload == "clients":
        return [tasks(("prose", "question")[client % 2], turn + client)[0] for client in range(TEXT_CLIENTS)]
    if workload == "question":
        return [f"{_QUESTIONS[turn % len(_QUESTIONS)]} Explain in detail."]
    form = "a long story" if workload == "prose" else "a long letter"
    return [f"Write {form} about {_SUBJECTS[turn % len(_SUBJECTS)]}."]


def repeated_share(prompt: str, answer: str) -> float:
    """Return the share of words that end a run of three seen before, which n-grams can draft."""
    before, words = (re.findall(r"\w{1,12}|\S", text) for text in (prompt, answer))
    everything = before + words
    seen, repeats = set(), 0
    for end in range(_NGRAM_WORDS, len(everything) + 1):
        run = tuple(everything[end - _NGRAM_WORDS : end])
        repeats += end > len(before) and run in seen
        seen.add(run)
    return repeats / max(len(words), 1)
