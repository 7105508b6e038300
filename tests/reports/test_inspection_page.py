import math

import pytest
import torch
from looking import is_uncovered
from playwright.sync_api import expect

from bitparity.conformance.policy import Policy
from bitparity.conformance.policy.survey import Survey
from bitparity.reports.model.inspection import Inspection, Logged
from bitparity.reports.views.inspection_page import render_inspection_text, write_inspection

RECIPES = ["fp8_current_scaling", "mxfp8", "mxfp4.floor", "fp4_ue8m0.trtllm_cpu"]
LAYERS = "#by-recipe tr:visible .layer"


@pytest.fixture(scope="module")
def inspection():
    """One loud row hurts a scale for the whole tensor, and a loud column hurts four bits."""
    torch.manual_seed(0)
    survey = Survey(Policy(), RECIPES)
    rows, columns = torch.ones(8, 1), torch.ones(64)
    rows[0], columns[::32] = 1e6, 100
    survey("loud_row", "activation", torch.randn(8, 64) * rows, 0)
    survey("loud_<b>columns", "activation", (1 + torch.rand(8, 64)) * columns, 0)
    for number in range(40):
        survey(f"model.layers.{number}.self_attn.q_proj", "weight", torch.randn(8, 64), 0)
    return Inspection(
        model="tiny",
        facts={"policy": "none"},
        notes=[],
        recipes=RECIPES,
        losses={"unquantised": 1.0},
        layers=survey.layers(),
        logged=[Logged(layer="loud_row", tensor="activation", step=0, values={"max": 1.0})],
    )


def page_of(inspection, folder):
    write_inspection(inspection, folder)
    return (folder / "index.html").as_uri()


def test_each_recipe_has_its_own_worst_layers(visit, inspection, tmp_path):
    page, printed = visit(page_of(inspection, tmp_path)), render_inspection_text(inspection)
    for recipe, layer in (("fp8_current_scaling", "loud_row"), ("mxfp4.floor", "loud_<b>columns")):
        worst = page.locator(f".worst section:has(h3:text-is('{recipe}')) li").first
        expect(worst).to_contain_text(f"{layer}, activation")
        assert f"under {recipe}:\n  {layer}, activation" in printed


def test_any_column_sorts_and_the_order_outlasts_reload_and_back(visit, inspection, tmp_path):
    page = visit(page_of(inspection, tmp_path), 400)
    for at, recipe in enumerate(RECIPES):
        for column, field in (("error", "error"), ("to zero", "flushed")):
            page.locator(f"[data-sort='{recipe} {column}'] button").press("Enter")
            values = {n.name: getattr(n.tensors[0].outcomes[at], field) for n in inspection.layers}
            shown = [values[name] for name in page.locator(LAYERS).all_text_contents()]
            assert shown == sorted(values.values(), reverse=True)

    page.get_by_label("Order").select_option("mxfp4.floor to zero")
    page.get_by_label("Tensors").select_option("activation")
    page.reload()
    expect(page.locator(LAYERS)).to_have_text(["loud_<b>columns", "loud_row"])
    page.locator("#by-recipe").scroll_into_view_if_needed()
    assert is_uncovered(page.locator("[aria-sort=descending]"))
    page.go_back()
    expect(page.locator("output")).to_have_text("42 of 42 rows")
    page.get_by_label("Order").select_option("")
    expect(page.locator(LAYERS)).to_have_text([layer.name for layer in inspection.layers])


def test_nan_and_a_refusal_sort_first(visit, inspection, tmp_path):
    survey = Survey(Policy(), RECIPES)
    survey("broken", "weight", torch.full((1, 64), math.nan), 0)
    broken = inspection.model_copy(update={"layers": inspection.layers + survey.layers()})
    page = visit(page_of(broken, tmp_path))
    for recipe in RECIPES:
        page.get_by_label("Order").select_option(f"{recipe} error")
        expect(page.locator(LAYERS).first).to_have_text("broken")
    expect(page.locator(".worst")).to_contain_text("broken, weight: refused")


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("width", [400, 800, 1280])
@pytest.mark.parametrize("table", ["recipes", "statistics"])
def test_names_and_headings_stay_in_view(visit, inspection, tmp_path, width, table):
    page = visit(f"{page_of(inspection, tmp_path)}?table={table}", width)
    row, headings = page.locator("tbody tr:visible").last, page.locator("thead tr:visible").last
    row.locator("td").last.scroll_into_view_if_needed()
    page.evaluate("scrollBy(0, 1000)")
    for part in (row.locator("th"), headings.locator("th").first, headings.locator("th").last):
        assert is_uncovered(part)
    assert page.evaluate("document.documentElement.scrollWidth") == width


def test_printing_shows_every_table(visit, inspection, tmp_path):
    page = visit(page_of(inspection, tmp_path))
    expect(page.locator(".figures:visible")).to_have_count(1)
    page.emulate_media(media="print")
    expect(page.locator(".figures:visible")).to_have_count(3)
