"""Schemathesis hook that lets requests pass validation, with a real image and the default collection."""

import schemathesis

from tests.support.sample_images import make_jpeg


@schemathesis.hook
def map_case(context, case):
    if isinstance(case.query, dict) and len(str(case.query.get("collection"))) % 4:
        case.query.pop("collection", None)
    if isinstance(case.body, dict) and case.body.get("file"):
        case.body["file"] = make_jpeg("cat")
    return case
