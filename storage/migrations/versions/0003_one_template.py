"""Format version 3. It runs in one transaction, with one function for each change.

A step spells out its tables and uses plain SQL, since storage/tables.py moves on with later
formats. It leaves a damaged row as it is, for `cache verify` to find.
"""

from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.execute("UPDATE tilefwk_revision SET number = number + 1")  # readers drop what they hold
