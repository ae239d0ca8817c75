"""The feature `media`: prompts hold images, video or sound, which an encoder must see first.

That gives a scheduler a second budget and a second cache. `items` says which items make sense and
which fit, and `rules` shadows the encodings. That KV depends on the items is in `media_records`.
"""

from stepcheck_spec.features.meaning import Meaning
from stepcheck_spec.features.media import items, rules

MEANING = Meaning(
    amendment=items.Sizes,
    amended_rules=(rules.ItemShape, rules.EncoderBudget, rules.EncoderCapacity, rules.Encodings),
    policy_rules=(rules.EncodeOnce,),
    fits=items.fits,
    problems=items.problems,
)
