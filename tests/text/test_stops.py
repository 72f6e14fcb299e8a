import random

from mlxserve.text.stops import StopStrings
from tests.text.support import random_split


def cut_letter_by_letter(text, stops, keep_match, unarmed_chars):
    for end in range(unarmed_chars + 1, len(text) + 1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            return text[: end if keep_match else end - max(lengths)], True
    return text, False


def test_every_split_is_cut_at_the_same_place():
    rng = random.Random(0)
    for _ in range(5000):
        text = "".join(rng.choices("abc", k=rng.randrange(14)))
        stops = ["".join(rng.choices("abc", k=rng.randint(1, 5))) for _ in range(rng.randrange(4))]
        keep_match, chunks, unarmed = rng.random() < 0.5, random_split(rng, text), rng.randrange(3)
        matcher, passed = StopStrings(stops, keep_match), ""
        for position, chunk in enumerate(chunks):
            if not matcher.matched:
                passed += matcher.push(chunk, armed=position >= unarmed)
        expected = cut_letter_by_letter(text, stops, keep_match, len("".join(chunks[:unarmed])))
        assert (passed + matcher.flush(), matcher.matched in stops) == expected, (chunks, stops)


def test_only_what_may_begin_a_stop_string_is_held():
    matcher = StopStrings(["END"])
    assert [matcher.push(chunk) for chunk in ("An E", "N", "EMY", " END.")] == ["An ", "", "ENEMY", " "]
