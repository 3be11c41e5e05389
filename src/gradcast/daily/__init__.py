"""The daily job: ingest new rows into a model directory, gate them, train, publish, and roll back.

Start reading at `update.py`. A period is *pending* from ingestion until the head version has trained on it,
*finished* once no more rows are expected, and *due* when it is finished and no earlier period blocks it.
The *head* is the version that updates continue from: the candidate if there is one, and otherwise the served version.
"""

from gradcast.daily.promote import promote
from gradcast.daily.rollback import rollback
from gradcast.daily.status import status
from gradcast.daily.update import update

__all__ = ["promote", "rollback", "status", "update"]
