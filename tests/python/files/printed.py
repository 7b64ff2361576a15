"""narrowbit only writes reports, so their samples are kept by writing all that they hold."""

import json

from files.readers import sample


def assert_still_holds(content, name, *, varying=()):
    """`content` has each key and value of the sample, or for a `varying` key one of that type."""

    def compare(new, old, path):
        if path and path[-1] in varying:
            assert type(new) is type(old), path
        elif isinstance(old, dict):
            assert old.keys() <= new.keys(), path
            for key in old:
                compare(new[key], old[key], (*path, key))
        elif isinstance(old, list):
            for index, pair in enumerate(zip(new, old, strict=True)):
                compare(*pair, (*path, index))
        else:
            assert (type(new), new) == (type(old), old), path

    compare(content, json.loads(sample(name)), ())
