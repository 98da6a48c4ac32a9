_target_: metalearn.tasks.Series
root: ???  # a CSV, TSV, xlsx, Parquet or JSON Lines file, with a row for each series and time
task_column: ???  # the column that names each row's series
target_column: ???  # the column to forecast
order_column: ???  # the column of times: dates, or whole numbers
horizon: ???  # the number of steps to forecast
season: null  # the steps in a season, or 1 for none; null: from the dates
features: null  # a list of columns that are fixed or known ahead; null: all the others
shots: null  # earlier forecasts of a series to adapt on; null: 8 to 24, by the horizon
decimal: null  # the decimal mark, . or , if the numbers leave it unclear
encoding: null  # of a text file; null: UTF-8 or UTF-16
sheet: null  # of a workbook; null: the one that has the columns
held_out: 0.2  # the share of the series that are tested but not trained on
