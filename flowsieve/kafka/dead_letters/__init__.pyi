from .replay import discard_letters as discard_letters
from .replay import replay_letters as replay_letters
from .replay import select_causes as select_causes
from .replay import summarize_letters as summarize_letters
