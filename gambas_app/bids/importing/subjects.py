"""Which patients are one child, and that child's study ID, birth date and sex."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

from gambas_app.bids.importing.classification import split_words
from gambas_app.bids.importing.id_table import Assignment, IdTable
from gambas_app.bids.importing.key import KeyRecord
from gambas_app.bids.importing.series import Patient, normalize_id
from gambas_app.errors import DataError


@dataclass(frozen=True)
class Subject:
    """One child. `assignment` is its row in the ID table."""

    participant_id: str
    birth_date: date | None
    sex: str | None
    assignment: Assignment | None
    warnings: tuple[str, ...]


class SubjectResolver:
    """Identifies the `patients` of an export by the key's `records` and by `table`.

    `records` may grow between calls. `root` is the dataset's directory.
    """

    def __init__(
        self, patients: Iterable[Patient], records: list[KeyRecord], table: IdTable, root: Path
    ) -> None:
        self.records, self.table, self.root = records, table, root
        self._by_patient_id = defaultdict[str, set[Patient]](set)
        self._by_participant_id = defaultdict[str, set[Patient]](set)
        for patient in {*patients, *(record.patient for record in records)}:
            self._by_patient_id[normalize_id(patient.patient_id)].add(patient)
            if assignment := table.find_assignment(patient):
                self._by_participant_id[assignment.participant_id].add(patient)

    def resolve_subject(self, patient: Patient) -> Subject:
        """Return the child that `patient` is. Raise `DataError` if that is ambiguous."""
        assignment = self.table.find_assignment(patient)
        aliases = self._find_aliases(patient, assignment)
        birth_date, sex = (
            _select_value(name, aliases, assignment) for name in ("birth_date", "sex")
        )
        warnings = []
        if len({_get_name_words(each) for each in aliases} - {frozenset()}) > 1:
            warnings.append("has several names in the headers. Check that they are one child.")
        if {each.birth_date for each in aliases} - {None, birth_date}:
            warnings.append("has another birth date in a header than in --ids, which was used.")
        participant_id = self._select_participant_id(aliases, assignment)
        return Subject(participant_id, birth_date, sex, assignment, tuple(warnings))

    def _find_aliases(self, patient: Patient, assignment: Assignment | None) -> set[Patient]:
        """Return every description of the child `patient`, in the export and in the key."""
        same_id = self._by_patient_id[normalize_id(patient.patient_id)]
        sites = defaultdict[str, set[Patient]](set)
        for other in same_id:
            sites[normalize_id(other.site)].add(other)
        local = sites.pop(normalize_id(patient.site))
        aliases = set(local)
        for remote in sites.values():
            other = next(iter(remote))
            other_assignment = self.table.find_assignment(other)
            if any(each and each.has_site for each in (assignment, other_assignment)):
                continue
            births = [{each.birth_date for each in group} - {None} for group in (local, remote)]
            are_distinct = all(births) and births[0].isdisjoint(births[1])
            if any(_is_same_child(first, second) for first in local for second in remote) or (
                assignment and births[0] & births[1]
            ):
                aliases |= remote
            elif (assignment or not are_distinct) and not self._is_settled(local):
                raise DataError(
                    f"The ID is also used at site '{other.site}', and it is unclear which child is "
                    "meant. List both in --ids with a site column or, if the two are one site, pass --site."
                )
        return aliases | (
            self._by_participant_id[assignment.participant_id] if assignment else set()
        )

    def _is_settled(self, patients: set[Patient]) -> bool:
        """Return whether the key alone determines the study ID of `patients`."""
        return not self.table.path and any(record.patient in patients for record in self.records)

    def _select_participant_id(self, aliases: set[Patient], assignment: Assignment | None) -> str:
        used_ids = {record.participant_id for record in self.records}
        known_ids = {record.participant_id for record in self.records if record.patient in aliases}
        claimed_ids = known_ids | ({assignment.participant_id} if assignment else set())
        if len(claimed_ids) > 1:
            raise DataError(
                f"The key and --ids make this child both {' and '.join(sorted(claimed_ids))}, and "
                "subjects are never renamed. Correct --ids, or import into a new directory."
            )
        if known_ids:
            return known_ids.pop()
        taken_ids = {
            name.lower() for name in (*used_ids, *(p.name for p in self.root.glob("sub-*")))
        }
        if assignment:
            if assignment.participant_id.lower() in taken_ids:
                raise DataError(
                    f"--ids gives it {assignment.participant_id}, which another patient has. Give "
                    "another ID or, if they are one child, list both patients under that ID."
                )
            return assignment.participant_id
        if self.table.path:
            raise DataError(f"It has no row in {self.table.path}. Add one with that ID and site.")
        if not all(name[4:].isdecimal() for name in used_ids):
            raise DataError("It is new, and this dataset's IDs came from a table. Pass --ids.")
        return f"sub-{find_next_number(name[4:] for name in taken_ids):04d}"


def find_next_number(labels: Iterable[str]) -> int:
    """Return 1 more than the largest number among `labels`."""
    return max((int(label) for label in labels if label.isdecimal()), default=0) + 1


def _select_value(name: str, aliases: set[Patient], assignment: Assignment | None) -> Any:
    """Return the field `name` of `assignment`, or else the one on which `aliases` agree."""
    if value := getattr(assignment, name, None):
        return value
    values = {getattr(each, name) for each in aliases} - {None}
    if name == "sex" and len(values) > 1:
        values.discard("O")  # scanners' default
    if len(values) > 1:
        raise DataError(
            f"Its scans disagree on {name} ({' and '.join(sorted(map(str, values)))}). If they are "
            f"one child's, give {name} in --ids. If not, import them apart, with different --site."
        )
    return next(iter(values), None)


def _get_name_words(patient: Patient) -> frozenset[str]:
    """Return the words of the name of `patient` that say more than its ID does."""
    placeholders = {"anonymous", "anonymized", "anon", "unknown", *split_words(patient.patient_id)}
    return frozenset(split_words(patient.name.lower())) - placeholders


def _is_same_child(first: Patient, second: Patient) -> bool:
    """Return whether two patients with one ID at different sites are certainly one child."""
    if first.flywheel_directory and first.flywheel_directory == second.flywheel_directory:
        return True
    evidence = [(each.birth_date, _get_name_words(each)) for each in (first, second)]
    return all(evidence[0]) and evidence[0] == evidence[1]
