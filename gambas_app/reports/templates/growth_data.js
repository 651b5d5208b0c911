const GROWTH = {{ chart_data | tojson }};
