"""Growth curves and comparisons of volumes, on generated tables whose truth is known."""

import numpy as np
import pandas as pd
import pytest
from generated_results import (
    MALE_EFFECT,
    SUBJECT_SD,
    VISIT_SD,
    compute_true_median,
    draw_study,
    draw_visits,
    make_volume_result,
)
from scipy import stats
from statsmodels.regression.mixed_linear_model import MixedLM

from gambas_app.anatomy.growth import get_typical_icv_ml
from gambas_app.evaluation import growth
from gambas_app.evaluation.mixed_model import fit_mixed_model
from gambas_app.evaluation.sessions import build_sessions_table
from gambas_app.evaluation.statistics import find_outliers
from gambas_app.evaluation.study import analyze_study

REGION, COLUMN = "total intracranial", "total_intracranial_ml"


def draw_sessions(seed, subject_count, log_effect=0.0):
    visits = draw_visits(np.random.default_rng(seed), subject_count, log_effect)
    columns = ["participant_id", "session_id", "age_months", COLUMN, "sex", "group"]
    return pd.DataFrame(visits, columns=columns)


@pytest.fixture
def one_region(monkeypatch):
    for name in ("HEADLINE_REGIONS", "SESSION_REGIONS"):
        monkeypatch.setattr(growth, name, (REGION,))
    monkeypatch.setattr("gc.collect", lambda: 0)  # statsmodels calls it in each correction


def test_mixed_model_equals_statsmodels():
    table = draw_sessions(0, 40)
    values, subjects = np.log(table[COLUMN].to_numpy()), table.participant_id.to_numpy(str)
    basis = growth.AgeSpline.from_sample(table.age_months.to_numpy(), 40)
    design = np.column_stack(
        [table.group == "B", basis.compute_design(table.age_months.to_numpy())]
    )
    fit, expected = (
        fit_mixed_model(values, design, subjects),
        MixedLM(values, design, subjects).fit(),
    )
    assert fit.coefficients == pytest.approx(expected.fe_params, abs=1e-4)
    assert np.sqrt(fit.covariance.diagonal()) == pytest.approx(expected.bse_fe, rel=0.02)
    assert fit.total_sd**2 == pytest.approx(expected.scale + expected.cov_re.item(), rel=1e-3)


def test_known_curve_centiles_and_rate_are_recovered():
    results, covariates = draw_study(np.random.default_rng(1), 400)
    tables = analyze_study(results, covariates, "site").tables
    curve = (
        tables["growth"].query("region == @REGION").set_index("age_months").loc[[1, 3, 6, 12, 18]]
    )
    ages = curve.index.to_numpy()
    median = compute_true_median(ages)
    assert curve.centile_50_ml.to_numpy() == pytest.approx(median, rel=0.025)
    rates = compute_true_median(ages + 0.5) - compute_true_median(ages - 0.5)
    assert curve.ml_per_month.to_numpy()[1:] == pytest.approx(rates[1:], rel=0.15)
    sd = np.linalg.norm([SUBJECT_SD, VISIT_SD, MALE_EFFECT / 2])
    assert np.log(curve.centile_95_ml / curve.centile_5_ml).to_numpy() == pytest.approx(
        2 * 1.645 * sd, rel=0.1
    )
    sessions = tables["sessions"]
    true_z_scores = np.log(sessions[COLUMN] / compute_true_median(sessions.age_months)) / sd
    assert (sessions.total_intracranial_z - true_z_scores).abs().mean() < 0.15
    assert sessions.left_thalamus_z.to_numpy() == pytest.approx(
        sessions.total_intracranial_z, abs=1e-3
    )


def test_known_group_effect_is_recovered(one_region):
    tests = pd.concat(
        growth.compare_volumes(draw_sessions(seed, 80, np.log(0.92))) for seed in range(40)
    )
    pairs = tests[tests["first"] == "A"]
    assert pairs.difference_percent.mean() == pytest.approx(-8, abs=0.8)
    assert ((pairs.low_percent < -8) & (pairs.high_percent > -8)).mean() >= 0.85
    assert (pairs.p < 0.05).mean() > 0.9
    assert tests[tests["first"].isna()].p.to_numpy() == pytest.approx(pairs.p.to_numpy())


@pytest.mark.parametrize("subject_count", [16, 60])
def test_null_effect_is_rejected_about_5_percent_of_the_time(one_region, subject_count):
    p_values = np.array(
        [growth.compare_volumes(draw_sessions(seed, subject_count)).p[0] for seed in range(300)]
    )
    lower, upper = stats.binom.interval(0.99, 300, 0.05)
    assert not np.isnan(p_values).any() and lower <= (p_values < 0.05).sum() <= upper


def test_p_values_are_corrected_across_volumes():
    tests = analyze_study(*draw_study(np.random.default_rng(2), 30, 0.1), "site").tables[
        "volume_tests"
    ]
    assert len(tests) == 2 * 11
    assert tests.p_holm.to_numpy() == pytest.approx(11 * tests.p.to_numpy(), rel=1e-2)


def test_sexes_can_be_the_groups(one_region):
    table = draw_sessions(3, 300)
    pair = growth.compare_volumes(table.assign(group=table.sex)).iloc[1]
    assert pair.low_percent < 100 * np.expm1(MALE_EFFECT) < pair.high_percent and pair.p < 1e-6


def test_curve_stays_between_two_distant_visits(one_region):
    rng = np.random.default_rng(4)
    ages = np.tile([3, 24], 60) + rng.normal(0, 0.1, 120)
    table = pd.DataFrame(
        {"participant_id": np.arange(120) // 2, "age_months": ages, "sex": "F", "group": "A"}
    )
    table[COLUMN] = compute_true_median(ages) * rng.lognormal(0, 0.08, 120)
    curve = growth.fit_growth(table).curves
    assert curve.centile_50_ml.to_numpy() == pytest.approx(
        compute_true_median(curve.age_months), rel=0.06
    )
    assert (curve.ml_per_month > 0).all()


@pytest.mark.parametrize(
    ("edit_table", "expected_note"),
    [
        (lambda table: table[table.participant_id < "009"], "needs 10 children"),
        (
            lambda table: table[(table.group == "A") | (table.participant_id < "004")],
            "Fewer than two",
        ),
        (
            lambda table: table.assign(age_months=table.age_months + 40 * (table.group == "B")),
            "do not overlap",
        ),
        (
            lambda table: table.assign(age_months=3 + 9 * (table.group == "B")),
            "told apart from age",
        ),
        (lambda table: table.assign(**{COLUMN: 500.0}), "same volume"),
    ],
)
def test_impossible_comparison_gives_note(one_region, edit_table, expected_note):
    tests = growth.compare_volumes(edit_table(draw_sessions(5, 30)))
    assert tests.p.isna().all() and expected_note in tests.note[0]


def test_too_few_subjects_or_ages_give_no_curve():
    def fit_ages(ages):
        results = [make_volume_result(str(i), "a", age, 900 + i) for i, age in enumerate(ages)]
        return growth.fit_growth(build_sessions_table(results, {}, {}))

    few, same_age = fit_ages(range(9)), fit_ages([12] * 6 + [12.5] * 6)
    assert few.curves.empty and few.z_scores.isna().all(axis=None) and "has 9" in few.notes[REGION]
    assert same_age.curves.empty and "same age" in same_age.notes[REGION]
    assert same_age.z_scores[REGION].std() == pytest.approx(1)
    assert not fit_ages(range(10)).curves.empty


def test_typical_newborn_is_no_outlier_among_toddlers():
    ages = np.linspace(0, 36, 300)
    log_volumes = np.log(list(map(get_typical_icv_ml, ages))) + 0.04 * (-1) ** np.arange(300)
    log_volumes[100] -= 0.4
    assert np.flatnonzero(find_outliers(log_volumes, ages)).tolist() == [100]
