"""`Places`: the names of the databases and tables in which Rollhouse keeps one project's own state."""

from dataclasses import dataclass

from rollhouse.sql.quoting import Name


@dataclass(frozen=True)
class Places:
    """All of these names are part of the stored format. Those of databases need no quotes."""

    suffix: str = ""
    """What tells a project's names from those of the others on its server."""

    @property
    def state(self) -> str:
        """The database of a server's journal and leases."""
        return f"rollhouse_state{self.suffix}"

    @property
    def change(self) -> str:
        """The database in which a change builds tables beside the live ones."""
        return f"rollhouse_change{self.suffix}"

    @property
    def replaced(self) -> str:
        """The database that keeps replaced and dropped tables for some days."""
        return f"rollhouse_replaced{self.suffix}"

    @property
    def paused(self) -> str:
        """The database in which rows wait for paused views."""
        return f"rollhouse_paused{self.suffix}"

    @property
    def tripwire(self) -> str:
        """The database of the views that notice other clients' inserts during a change."""
        return f"rollhouse_scratch_tripwire{self.suffix}"

    @property
    def dead_letter_log(self) -> Name:
        """The table that holds dead letters, also those that were retried."""
        return Name("default", f"rollhouse_dead_letter_log{self.suffix}")

    @property
    def dead_letters(self) -> Name:
        """The view through which dead letters are read."""
        return Name("default", f"rollhouse_dead_letters{self.suffix}")

    def shadow(self, table: Name) -> Name:
        """Return the name under which the next version of `table` is built, beside the live one."""
        return Name(self.change, f"new {table}")

    def snapshot(self, table: Name, *, is_shadow: bool = False) -> Name:
        """Return the name of the snapshot of a live table, or of its shadow table once that is filled."""
        return Name(self.change, f"{'filled' if is_shadow else 'frozen'} {table}")

    def arrivals(self, table: Name) -> Name:
        """Return the name of the table that collects the rows which arrive for `table` during a rebuild."""
        return Name(self.change, f"late {table}")
