// All use of the chart library. Its colours suit both a light and a dark page.

const PALETTE = ["#3b82d6", "#e08a1e", "#2fa376", "#a56bd6", "#29a8b8", "#b5a032", "#d170a8",
                 "#8a7560"];
const GREY = "#7f8893";
const RED = "#e5484d";
const colour = (index) => PALETTE[index % PALETTE.length];
// From blue at 0 to orange at 1.
const shade = (share) => `hsl(${Math.round(215 - 185 * share)}, 55%, 48%)`;

function legend(entries) {
  const dot = (own) => h("i", { style: `background: ${own}` });
  return h("p.legend", entries.map(([name, own]) => h("span", dot(own), name)));
}

// A section with a chart of points, lines, and bars in lanes. Each has a `name` and a `value` for
// its tooltip, and a `colour`.
class ChartSection extends Section {
  constructor(parent, id, title, options) {
    super(parent, id, title, options);
    this.options = options;
    this.frame = h("div.chart", { role: "img", "aria-label": title });
    this.body.before(this.frame);
  }

  create() {
    const { lanes, dot = 7, whole, fromZero, log } = this.options;
    const plot = Bokeh.Plotting.figure({
      height: 260,
      y_axis_type: log ? "log" : "auto",
      sizing_mode: "stretch_width",
      tools: lanes ? "xbox_zoom,reset" : [],
      toolbar_location: null,
      background_fill_color: null,
      border_fill_color: null,
      outline_line_color: null,
      y_range: lanes ? new Bokeh.FactorRange() : new Bokeh.DataRange1d(fromZero ? { start: 0 } : {}),
    });
    const source = () => new Bokeh.ColumnDataSource({ data: columns([]) });
    this.sources = { points: source(), lines: source(), bars: source() };
    const [x, y, end, color] = ["x", "y", "end", "colour"].map((field) => ({ field }));
    const { points, lines, bars } = this.sources;
    let renderers;
    if (lanes) {
      const look = { height: 0.7, color, fill_alpha: 0.65 };
      renderers = [plot.hbar({ y, left: x, right: end, source: bars, ...look })];
      plot.on_event("doubletap", () => plot.reset.emit());
    } else {
      plot.multi_line({ xs: x, ys: y, color, line_width: 1.5, source: lines });
      renderers = [plot.scatter({ x, y, size: dot, color, source: points })];
      plot.x_range.range_padding = plot.y_range.range_padding = 0.15;
    }
    plot.add_tools(new Bokeh.HoverTool({
      renderers,
      tooltips: [[this.options.thing, "@name"], [this.options.measure, "@value"]],
    }));
    for (const axis of [...plot.xaxes, ...plot.yaxes]) {
      axis.setv({
        axis_line_color: null,
        major_tick_line_color: null,
        minor_tick_line_color: null,
        major_label_text_color: GREY,
        axis_label_text_color: GREY,
        axis_label_text_font_style: "normal",
      });
    }
    for (const grid of plot.center) grid.setv({ grid_line_color: GREY, grid_line_alpha: 0.2 });
    if (log) plot.yaxes[0].formatter = new Bokeh.BasicTickFormatter();
    if (whole) plot.xaxes[0].ticker.min_interval = 1;
    this.plot = plot;
  }

  // With nothing to plot, it shows `instead`, or else hides.
  draw({ x, y = "", points = [], lines = [], bars = [], lanes, key, instead }) {
    const empty = points.length + bars.length === 0;
    this.frame.hidden = empty;
    this.show(empty && !instead ? [] : { empty, key }, () => (empty ? hint(instead) : legend(key)));
    const all = JSON.stringify([x, points, lines, bars, lanes]);
    if (empty || all === this.drawn) return;
    const first = !this.drawn;
    this.drawn = all;
    if (first) this.create();
    const { plot, sources } = this;
    plot.xaxes[0].axis_label = x;
    plot.yaxes[0].axis_label = y;
    if (lanes) {
      plot.y_range.factors = lanes.toReversed();
      plot.height = 70 + Math.min(26 * lanes.length, 780);
      plot.yaxes[0].visible = lanes.length <= 60;
    }
    for (const [name, rows] of Object.entries({ points, lines, bars })) {
      sources[name].data = columns(rows);
    }
    if (first) Bokeh.Plotting.show(plot, this.frame);
  }
}

function columns(rows) {
  const fields = ["x", "y", "end", "colour", "name", "value"];
  return Object.fromEntries(fields.map((field) => [field, rows.map((row) => row[field] ?? 0)]));
}
