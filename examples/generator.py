"""A filter that turns JSON lines into multislot text, for `pipe_command = "python generator.py"`."""

import json

import oarlock


class Clicks(oarlock.DataGenerator):
    def generate_sample(self, line):
        event = json.loads(line)
        yield {"label": event["clicked"], "price": event["price"], "history": event["item_ids"]}


Clicks().run_from_stdin()  # writes multislot, in the order of the dict
