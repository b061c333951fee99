"""Simulates screening for retinopathy of prematurity at the seven hospitals of Lu et al.

Severity is continuous, on one scale at all sites: no plus below 1, pre-plus from 1, plus from 2.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float, Int, UInt8
from scipy.special import ndtri

from octjax.errors import BadOption
from octjax.simulation.rop_camera import Camera, draw_view, vessel_map
from octjax.simulation.rop_vessels import draw_fellow_trees

STUDY_INFANTS = 867
SIDES = ("R", "L")
GESTATION_LIMITS_WEEKS, BIRTH_WEIGHT_LIMITS_G = (22.5, 34.0), (380, 2200)
RECALL_WEEKS = {1: 0.45, 2: 0.5, 3: 0.05}  # The share of exams followed by each gap.
MOST_EXAMS = 12

GRADES = ("no plus", "pre-plus", "plus")
MOST_PLUS_IMAGES = 4  # Of one infant: plus disease is treated within two exams.
READING_ERRORS = np.geomspace(0.01, 3, 120)  # The deviations tried, in grades.
READINGS, KAPPA_TOLERANCE = 40, 0.01

Values = Float[np.ndarray, "images"]
Codes = Int[np.ndarray, "images"]


@dataclass(frozen=True)
class Site:
    name: str
    # From the paper's table 1.
    images: int
    plus: int
    clinical_plus: int
    kappa: float
    birth_weight_g: tuple[float, float]  # Mean and deviation.
    gestation_weeks: tuple[float, float]
    # Chosen for the simulator, as the paper does not give these.
    pre_plus_share: float
    pre_plus_calls: float  # The ratio of clinical pre-plus grades to reference ones.


SITES = (
    Site("A", 911, 27, 25, 0.67, (937, 321), (27.1, 2.3), 0.15, 0.85),
    Site("B", 328, 0, 0, 0.66, (1103, 323), (28.3, 2.0), 0.08, 1.2),
    Site("C", 61, 4, 2, 0.21, (770, 322), (26.1, 2.8), 0.22, 0.4),
    Site("D", 727, 35, 26, 0.51, (882, 283), (26.8, 2.2), 0.18, 1.5),
    Site("E", 248, 28, 21, 0.46, (800, 232), (25.9, 2.1), 0.25, 0.6),
    Site("F", 1344, 22, 20, 0.19, (963, 337), (27.4, 2.3), 0.13, 0.3),
    Site("G", 1626, 40, 54, 0.83, (1059, 334), (27.9, 2.4), 0.15, 1.05),
)

CAMERAS = {
    "A": Camera(zoom=1.00, aim_mm=2.2, finest_mm=0.050, dropout=0.5, blur_mm=0.020, specks=4),
    "B": Camera(zoom=0.90, aim_mm=3.0, finest_mm=0.062, dropout=0.4, blur_mm=0.017, specks=2),
    "C": Camera(zoom=1.16, aim_mm=1.2, finest_mm=0.070, dropout=1.1, blur_mm=0.030, specks=14),
    "D": Camera(zoom=1.10, aim_mm=2.8, finest_mm=0.056, dropout=0.7, blur_mm=0.026, specks=6),
    "E": Camera(zoom=0.94, aim_mm=0.6, finest_mm=0.046, dropout=0.7, blur_mm=0.020, specks=18),
    "F": Camera(zoom=1.04, aim_mm=1.6, finest_mm=0.064, dropout=0.9, blur_mm=0.027, specks=9),
    "G": Camera(zoom=0.97, aim_mm=2.4, finest_mm=0.043, dropout=0.3, blur_mm=0.016, specks=3),
}


@dataclass(frozen=True)
class Photograph:
    side: str
    week: int  # From the infant's first exam.
    severity: float
    reference: str
    clinical: str


@dataclass(frozen=True)
class Infant:
    site: Site
    gestation_weeks: float
    birth_weight_g: int
    first_age_weeks: float  # Postmenstrual, at the first exam.
    photographs: list[Photograph]


def draw_infants(rng: np.random.Generator, infants: int) -> list[Infant]:
    """Draws a whole cohort, one site after another, with the sites' counts scaled to so many `infants`.

    The paper gives only the total of infants, so they are shared in proportion to the images.
    """
    if infants < len(SITES):
        raise BadOption(
            f"patients is {infants!r}, too few for {len(SITES)} sites of at least one infant. "
            f"Pass {len(SITES)} or more; the study had {STUDY_INFANTS}."
        )
    images = np.array([site.images for site in SITES])
    fair = infants * images / images.sum()
    counts = np.maximum(fair.astype(int), 1)
    while counts.sum() < infants:
        counts[np.argmax(fair - counts)] += 1
    while counts.sum() > infants:
        counts[np.argmax(np.where(counts > 1, counts - fair, -np.inf))] -= 1
    scale, cohort = infants / STUDY_INFANTS, list[Infant]()
    for site, count in zip(SITES, counts.tolist(), strict=True):
        scaled = replace(site, plus=round(site.plus * scale), clinical_plus=round(site.clinical_plus * scale))
        cohort += _draw_site(rng, replace(scaled, images=max(round(site.images * scale), 2 * count)), count)
    return cohort


def _draw_site(rng: np.random.Generator, site: Site, infants: int) -> Iterator[Infant]:
    maturity, growth, unexplained = rng.normal(size=(3, infants))
    size = 0.8 * maturity + 0.6 * growth
    gestation = np.clip(site.gestation_weeks[0] + site.gestation_weeks[1] * maturity, *GESTATION_LIMITS_WEEKS)
    weight = np.clip(site.birth_weight_g[0] + site.birth_weight_g[1] * size, *BIRTH_WEIGHT_LIMITS_G)
    risk = 0.75 * unexplained - 0.35 * (maturity + size)
    first_age = (np.maximum(gestation + 4, 31) + rng.exponential(1.5, infants)).round(1)

    exams = _share_exams(rng, risk, total=(site.images + 1) // 2)
    gaps = [rng.choice(list(RECALL_WEEKS), count - 1, p=list(RECALL_WEEKS.values())) for count in exams]
    # An odd count leaves the last exam with one eye.
    exam, side = np.divmod(np.arange(site.images), 2)
    infant = np.repeat(np.arange(infants), exams)[exam]
    week = np.concatenate([np.append(0, gap.cumsum()) for gap in gaps])[exam]

    peak_age, span = rng.normal(37.5, 1.8, infants), rng.lognormal(np.log(4.5), 0.2, infants)
    course = np.exp(-(((first_age[infant] + week - peak_age[infant]) / span[infant]) ** 2))
    peak = np.exp(0.5 * risk[:, None] + 0.1 * rng.normal(size=(infants, 2)))
    illness = peak[infant, side] * (0.25 + course) * rng.lognormal(0, 0.06, site.images)

    severity = _severities(illness, infant, site)
    reference = np.digitize(severity, [1, 2])
    clinical = _clinical_grades(rng, severity, reference, exam, site)
    photographs: list[list[Photograph]] = [[] for _ in range(infants)]
    for i in range(site.images):
        grades = GRADES[reference[i]], GRADES[clinical[i]]
        photographs[infant[i]].append(Photograph(SIDES[side[i]], int(week[i]), float(severity[i]), *grades))
    for i in range(infants):
        yield Infant(site, round(gestation[i], 1), round(weight[i]), first_age[i], photographs[i])


def _share_exams(
    rng: np.random.Generator, risk: Float[np.ndarray, "infants"], total: int
) -> Int[np.ndarray, "infants"]:
    """Returns each infant's number of exams. All have one, and infants at risk get more of the rest."""
    candidates = np.repeat(np.arange(len(risk)), MOST_EXAMS - 1)
    odds = np.exp(0.4 * risk)[candidates]
    again = rng.choice(candidates, total - len(risk), replace=False, p=odds / odds.sum())
    return 1 + np.bincount(again, minlength=len(risk))


def render(
    rng: np.random.Generator, infant: Infant, size: tuple[int, int]
) -> Iterator[UInt8[np.ndarray, "rows columns"]]:
    """Yields the vessel map of each of the infant's photographs."""
    trees = dict(zip(SIDES, draw_fellow_trees(rng), strict=True))
    for photograph in infant.photographs:
        view = draw_view(rng, CAMERAS[infant.site.name], photograph.side)
        yield vessel_map(rng, trees[photograph.side].at(photograph.severity), view, size)


def _severities(illness: Values, infant: Codes, site: Site) -> Values:
    """Maps `illness` to severity, keeping its order, so that the site has its count of each grade."""
    images = len(illness)
    rank = np.argsort(_worst_first(illness, infant, site.plus))
    abnormal = site.plus + round(site.pre_plus_share * images)
    # A grade with no images begins just above the worst one.
    pre_plus_from, plus_from = -ndtri(np.maximum([abnormal, site.plus], [0.3, 0.2]) / images)
    scores = -ndtri((rank + 0.5) / images)
    return np.interp(scores, [-2.5, pre_plus_from, plus_from, plus_from + 1.2], [0, 1, 2, 3])


def _worst_first(illness: Values, infant: Codes, plus: int) -> Codes:
    """Orders the images by falling illness, but limits each infant's share of the first `plus` places."""
    most = np.clip(plus // 3, 1, MOST_PLUS_IMAGES)
    taken: Counter[int] = Counter()
    first: list[int] = []
    rest: list[int] = []
    for image in np.argsort(-illness):
        taken[infant[image]] += 1
        (first if len(first) < plus and taken[infant[image]] <= most else rest).append(image)
    return np.array(first + rest)


def _clinical_grades(
    rng: np.random.Generator, severity: Values, reference: Codes, exam: Codes, site: Site
) -> Codes:
    """Returns grades from a noisy reading of the severity, compared with the site's two thresholds.

    The thresholds give the site's counts of clinical grades. The noise, half of whose variance both eyes
    of an exam share, is scaled to give the site's kappa.
    """
    pre_plus = round(site.pre_plus_calls * np.sum(reference == 1))
    counts = [len(severity) - pre_plus - site.clinical_plus, pre_plus, site.clinical_plus]
    ascending = np.repeat([0, 1, 2], counts)
    # Linear kappa is 1 - disagreement / chance, and the counts alone fix the disagreement by chance.
    chance = sum(count * np.abs(reference - grade).mean() for grade, count in enumerate(counts))
    best, best_miss = ascending, np.inf
    # Kappa moves in jumps at a small site, so one draw of the noise may step over it.
    for _ in range(READINGS):
        noise = (rng.normal(size=exam.max() + 1)[exam] + rng.normal(size=len(exam))) / np.sqrt(2)
        for deviation in READING_ERRORS:
            grades = np.empty_like(ascending)
            grades[np.argsort(severity + deviation * noise)] = ascending
            miss = abs(np.abs(grades - reference).sum() - (1 - site.kappa) * chance)
            if miss < best_miss:
                best, best_miss = grades, miss
        if best_miss <= max(KAPPA_TOLERANCE * chance, 1):
            break
    return best
