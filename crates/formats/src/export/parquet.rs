//! Writes rows as a Parquet file. A column's type is inferred from its name, which carries its unit
//! as in Anthill's JSON.

use std::sync::Arc;

use jiff::Timestamp;
use parquet::basic::Compression;
use parquet::data_type::{ByteArrayType, DataType, DoubleType, Int64Type};
use parquet::errors::{ParquetError, Result};
use parquet::file::properties::WriterProperties;
use parquet::file::writer::{SerializedColumnWriter, SerializedFileWriter};
use parquet::schema::parser::parse_message_type;
use serde::Serialize;
use serde_json::Value;

const GROUP_ROWS: usize = 50_000;

enum ColumnType {
    Text,
    Integer,
    Float,
    Instant,
}

fn column_type(column: &str) -> ColumnType {
    match column {
        "jobs" | "jobs_started" | "cpus" | "time_limit_seconds" => ColumnType::Integer,
        _ if column.ends_with("_bytes") => ColumnType::Integer,
        _ if column.ends_with("_at") => ColumnType::Instant,
        _ if ["utilization", "efficiency"].contains(&column) || column.contains('_') => {
            ColumnType::Float
        }
        _ => ColumnType::Text,
    }
}

fn write_column<T: DataType>(
    column: &mut SerializedColumnWriter,
    cells: impl Iterator<Item = Option<T::T>>,
) -> Result<usize> {
    let cells: Vec<Option<T::T>> = cells.collect();
    let is_known: Vec<i16> = cells.iter().map(|cell| cell.is_some().into()).collect();
    column.typed::<T>().write_batch(
        &cells.into_iter().flatten().collect::<Vec<_>>(),
        Some(&is_known),
        None,
    )
}

pub(super) fn write(columns: &str, rows: &[impl Serialize]) -> Result<Vec<u8>> {
    let fields = columns.split(' ').map(|name| match column_type(name) {
        ColumnType::Text => format!("OPTIONAL BINARY {name} (STRING);"),
        ColumnType::Integer => format!("OPTIONAL INT64 {name};"),
        ColumnType::Float => format!("OPTIONAL DOUBLE {name};"),
        ColumnType::Instant => format!("OPTIONAL INT64 {name} (TIMESTAMP(MILLIS,true));"),
    });
    let schema =
        parse_message_type(&format!("message usage {{ {} }}", fields.collect::<String>()))?;
    let properties = WriterProperties::builder().set_compression(Compression::SNAPPY).build();
    let mut file = SerializedFileWriter::new(Vec::new(), Arc::new(schema), Arc::new(properties))?;
    for rows in rows.chunks(GROUP_ROWS) {
        let rows: Vec<Value> = rows
            .iter()
            .map(serde_json::to_value)
            .collect::<Result<_, _>>()
            .map_err(|error| ParquetError::External(error.into()))?;
        let mut group = file.next_row_group()?;
        for name in columns.split(' ') {
            let (Some(mut column), cells) =
                (group.next_column()?, rows.iter().map(|row| super::field(row, name)))
            else {
                break;
            };
            let instant = |cell: &Value| cell.as_str()?.parse().ok().map(Timestamp::as_millisecond);
            match column_type(name) {
                ColumnType::Text => write_column::<ByteArrayType>(
                    &mut column,
                    cells.map(|cell| cell.as_str().map(Into::into)),
                ),
                ColumnType::Integer => {
                    write_column::<Int64Type>(&mut column, cells.map(Value::as_i64))
                }
                ColumnType::Float => {
                    write_column::<DoubleType>(&mut column, cells.map(Value::as_f64))
                }
                ColumnType::Instant => write_column::<Int64Type>(&mut column, cells.map(instant)),
            }?;
            column.close()?;
        }
        group.close()?;
    }
    file.into_inner()
}

#[cfg(test)]
mod tests {
    use parquet::file::reader::{FileReader, SerializedFileReader};
    use parquet::record::RowAccessor;

    use super::*;

    #[test]
    fn a_row_group_has_50_000_rows() {
        let groups = |count: u64| {
            let rows = Vec::from_iter((0..count).map(|jobs| serde_json::json!({"jobs": jobs})));
            let bytes = bytes::Bytes::from(write("jobs", &rows).unwrap());
            let file = SerializedFileReader::new(bytes).unwrap();
            let read =
                file.get_row_iter(None).unwrap().map(|row| row.unwrap().get_long(0).unwrap());
            assert!(read.eq(0..count as i64));
            file.num_row_groups()
        };
        assert_eq!([50_000, 50_001].map(groups), [1, 2]);
    }
}
