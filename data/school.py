"""A small college: its people, their addresses, courses, attendance and assessments.

The rows are uneven on purpose, so that a nearly right query gives another result: people move
house and share names, ids differ from table to table, some students take no course or never turn
up, some grades are still missing, and candidates resit.
"""

from collections.abc import Iterator
from datetime import date, timedelta

from sqlalchemy import Connection, ForeignKey, UniqueConstraint
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, relationship

from sql_env.data.dice import FIRST_NAMES, LAST_NAMES, Dice, email_address

SEED = 101
ADDRESS_COUNT = 50
PERSON_COUNT = 90
STUDENT_COUNT = 60
CANDIDATE_COUNT = 32
TERM_START = date(2024, 9, 9)
TERM_WEEKS = 6
PASS_MARK = 60

# City, state and the start of its ZIP codes.
TOWNS = (
    ("Boston", "MA", "021"), ("Cambridge", "MA", "021"), ("Salem", "MA", "019"),
    ("Providence", "RI", "029"), ("Newport", "RI", "028"), ("Hartford", "CT", "061"),
    ("Albany", "NY", "122"),
)  # fmt: skip
STREETS = ("Elm Street", "Harbor Road", "Maple Avenue", "Mill Lane", "Park Street", "River Road")
# Id, name, department, credits, prerequisite, and the share of students who take it.
COURSES = (
    ("CS101", "Introduction to Programming", "Computer Science", 4, None, 0.6),
    ("CS201", "Data Structures", "Computer Science", 4, "CS101", 0.35),
    ("CS220", "Databases", "Computer Science", 3, "CS101", 0.3),
    ("CS340", "Machine Learning", "Computer Science", 5, "CS201", 0.2),
    ("CS450", "Compilers", "Computer Science", 5, "CS201", 0),
    ("MATH101", "Calculus", "Mathematics", 4, None, 0.5),
    ("MATH210", "Linear Algebra", "Mathematics", 3, "MATH101", 0.25),
    ("MATH230", "Statistics", "Mathematics", 3, "MATH101", 0.3),
    ("PHYS101", "Mechanics", "Physics", 4, "MATH101", 0.2),
    ("PHYS240", "Optics", "Physics", 3, "PHYS101", 0.1),
    ("HIST110", "World History", "History", 2, None, 0.25),
    ("HIST320", "Medieval Europe", "History", 3, "HIST110", 0),
    ("LANG101", "Spanish", "Languages", 2, None, 0.25),
    ("LANG102", "French", "Languages", 2, None, 0.15),
)
MAJORS = {"Computer Science": 6, "Mathematics": 4, "Physics": 3, "History": 2, None: 2}
QUALIFICATIONS = ("Accounting", "Data Analysis", "First Aid", "Teaching")


class Base(DeclarativeBase):
    """The tables of the school database."""


class Address(Base):
    """A postal address."""

    __tablename__ = "Addresses"

    address_id: Mapped[int] = mapped_column(primary_key=True)
    street: Mapped[str]
    city: Mapped[str]
    state: Mapped[str]
    zip_code: Mapped[str]


class Person(Base):
    """Someone whom the school knows, who may be a student."""

    __tablename__ = "People"

    person_id: Mapped[int] = mapped_column(primary_key=True)
    first_name: Mapped[str]
    last_name: Mapped[str]
    email: Mapped[str] = mapped_column(unique=True)
    phone: Mapped[str | None]
    birth_date: Mapped[date]

    addresses: Mapped[list["PersonAddress"]] = relationship()


class PersonAddress(Base):
    """A stay at an address. `date_to` is NULL while the person still lives there."""

    __tablename__ = "People_Addresses"

    person_address_id: Mapped[int] = mapped_column(primary_key=True)
    person_id: Mapped[int] = mapped_column(ForeignKey("People.person_id"))
    address_id: Mapped[int] = mapped_column(ForeignKey("Addresses.address_id"))
    date_from: Mapped[date]
    date_to: Mapped[date | None]


class Student(Base):
    """A person who is enrolled."""

    __tablename__ = "Students"

    student_id: Mapped[int] = mapped_column(primary_key=True)
    person_id: Mapped[int] = mapped_column(ForeignKey("People.person_id"), unique=True)
    major: Mapped[str | None]
    entry_year: Mapped[int]

    registrations: Mapped[list["StudentCourseRegistration"]] = relationship()


class Course(Base):
    """A course, which may require another."""

    __tablename__ = "Courses"

    course_id: Mapped[str] = mapped_column(primary_key=True)
    course_name: Mapped[str] = mapped_column(unique=True)
    department: Mapped[str]
    credits: Mapped[int]
    prerequisite_id: Mapped[str | None] = mapped_column(ForeignKey("Courses.course_id"))


class StudentCourseRegistration(Base):
    """A student's place on a course. `grade` is NULL until one is given."""

    __tablename__ = "Student_Course_Registrations"

    registration_id: Mapped[int] = mapped_column(primary_key=True)
    student_id: Mapped[int] = mapped_column(ForeignKey("Students.student_id"))
    course_id: Mapped[str] = mapped_column(ForeignKey("Courses.course_id"))
    registration_date: Mapped[date]
    grade: Mapped[int | None]

    attendance: Mapped[list["StudentCourseAttendance"]] = relationship()

    __table_args__ = (UniqueConstraint("student_id", "course_id"),)


class StudentCourseAttendance(Base):
    """One class that a registered student came to."""

    __tablename__ = "Student_Course_Attendance"

    registration_id: Mapped[int] = mapped_column(
        ForeignKey("Student_Course_Registrations.registration_id"), primary_key=True
    )
    attendance_date: Mapped[date] = mapped_column(primary_key=True)
    minutes_late: Mapped[int]


class Candidate(Base):
    """A person who applied for a professional qualification, student or not."""

    __tablename__ = "Candidates"

    candidate_id: Mapped[int] = mapped_column(primary_key=True)
    person_id: Mapped[int] = mapped_column(ForeignKey("People.person_id"), unique=True)
    application_date: Mapped[date]

    assessments: Mapped[list["CandidateAssessment"]] = relationship()


class CandidateAssessment(Base):
    """One attempt at a qualification."""

    __tablename__ = "Candidate_Assessments"

    assessment_id: Mapped[int] = mapped_column(primary_key=True)
    candidate_id: Mapped[int] = mapped_column(ForeignKey("Candidates.candidate_id"))
    qualification: Mapped[str]
    assessment_date: Mapped[date]
    score: Mapped[int]
    outcome: Mapped[str]


def fill(db: Connection) -> None:
    """Create the tables, and insert the same rows every time."""
    dice = Dice(SEED)
    Base.metadata.create_all(db)
    with Session(db) as session:
        for rows in (_addresses, _people, _courses, _students, _candidates):
            session.add_all(rows(dice))
            session.commit()


def _addresses(dice: Dice) -> Iterator[Address]:
    for _ in range(ADDRESS_COUNT):
        city, state, zip_prefix = dice.pick(TOWNS)
        street = f"{dice.between(1, 240)} {dice.pick(STREETS)}"
        zip_code = f"{zip_prefix}{dice.between(1, 40):02}"
        yield Address(street=street, city=city, state=state, zip_code=zip_code)


def _people(dice: Dice) -> Iterator[Person]:
    for number in range(1, PERSON_COUNT + 1):
        first, last = dice.pick(FIRST_NAMES), dice.pick(LAST_NAMES)
        yield Person(
            first_name=first,
            last_name=last,
            email=email_address(first, last, number),
            phone=None if dice.chance(0.15) else f"555-01{number:02}",
            birth_date=dice.day(date(1994, 1, 1), date(2004, 12, 31)),
            addresses=list(_stays(dice)),
        )


def _stays(dice: Dice) -> Iterator[PersonAddress]:
    moved_in = dice.day(date(2016, 1, 1), date(2020, 6, 30))
    for moves_left in reversed(range(dice.weighted({0: 1, 1: 9, 2: 5, 3: 2}))):
        moved_out = moved_in + timedelta(days=dice.between(120, 750))
        yield PersonAddress(
            address_id=dice.between(1, ADDRESS_COUNT),
            date_from=moved_in,
            date_to=moved_out if moves_left else None,
        )
        moved_in = moved_out


def _courses(_: Dice) -> Iterator[Course]:
    for course_id, name, department, credits, prerequisite_id, _share in COURSES:
        yield Course(
            course_id=course_id,
            course_name=name,
            department=department,
            credits=credits,
            prerequisite_id=prerequisite_id,
        )


def _some_people(dice: Dice, count: int) -> list[int]:
    return dice.shuffled(range(1, PERSON_COUNT + 1))[:count]


def _students(dice: Dice) -> Iterator[Student]:
    for student_id, person_id in enumerate(_some_people(dice, STUDENT_COUNT), start=1001):
        on_leave = dice.chance(0.08)
        yield Student(
            student_id=student_id,
            person_id=person_id,
            major=dice.weighted(MAJORS),
            entry_year=dice.between(2021, 2024),
            registrations=[] if on_leave else list(_registrations(dice)),
        )


def _registrations(dice: Dice) -> Iterator[StudentCourseRegistration]:
    ability = dice.between(55, 88)
    for index, (course_id, *_, share) in enumerate(COURSES):
        if not dice.chance(share):
            continue
        attendance = list(_attendance(dice, first_class=TERM_START + timedelta(days=index % 5)))
        graded = bool(attendance) and dice.chance(0.9)
        yield StudentCourseRegistration(
            course_id=course_id,
            registration_date=dice.day(date(2024, 6, 15), date(2024, 9, 6)),
            grade=ability + dice.between(-14, 12) if graded else None,
            attendance=attendance,
        )


def _attendance(dice: Dice, first_class: date) -> Iterator[StudentCourseAttendance]:
    diligence = dice.weighted({0.0: 1, 0.4: 3, 0.8: 6})
    for week in range(TERM_WEEKS):
        if dice.chance(diligence):
            yield StudentCourseAttendance(
                attendance_date=first_class + timedelta(weeks=week),
                minutes_late=dice.between(1, 25) if dice.chance(0.2) else 0,
            )


def _candidates(dice: Dice) -> Iterator[Candidate]:
    for candidate_id, person_id in enumerate(_some_people(dice, CANDIDATE_COUNT), start=501):
        applied = dice.day(date(2023, 9, 1), date(2024, 5, 31))
        yield Candidate(
            candidate_id=candidate_id,
            person_id=person_id,
            application_date=applied,
            assessments=list(_assessments(dice, applied)),
        )


def _assessments(dice: Dice, day: date) -> Iterator[CandidateAssessment]:
    for qualification in dice.shuffled(QUALIFICATIONS)[: dice.weighted({0: 1, 1: 3, 2: 3, 3: 2})]:
        for _ in range(dice.between(1, 3)):
            day += timedelta(days=dice.between(10, 45))
            score = dice.between(30, 98)
            yield CandidateAssessment(
                qualification=qualification,
                assessment_date=day,
                score=score,
                outcome="Pass" if score >= PASS_MARK else "Fail",
            )
            if score >= PASS_MARK:
                break
