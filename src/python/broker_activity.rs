//! Converts a snapshot of the broker's activity to the mappings that `_broker/activity.py` defines.

use std::net::IpAddr;
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::request::broker::activity::{
    BUCKET_BOUNDS, Consumer, Distribution, Ended, Request, Snapshot, Source,
};

type Dict<'py> = Bound<'py, PyDict>;

/// Adds the keys of `snapshot` to `statistics`.
pub fn add_to(statistics: &Dict<'_>, snapshot: &Snapshot) -> PyResult<()> {
    let py = statistics.py();
    let queues = PyDict::new(py);
    for (command, queue) in &snapshot.queues {
        let dict = PyDict::new(py);
        dict.set_item("count", queue.count)?;
        dict.set_item("oldest_wait_seconds", queue.oldest_wait.as_secs_f64())?;
        queues.set_item(command.name(), dict)?;
    }
    let commands = PyDict::new(py);
    for (command, totals) in &snapshot.commands {
        let (dict, recent) = (PyDict::new(py), totals.recent_worker_time);
        dict.set_item("count", totals.count)?;
        dict.set_item("errors", totals.errors)?;
        dict.set_item("recent_worker_seconds", recent.as_secs_f64())?;
        dict.set_item("wait_seconds", distribution(py, &totals.wait)?)?;
        dict.set_item("run_seconds", distribution(py, &totals.run)?)?;
        commands.set_item(command.name(), dict)?;
    }
    let bounds = BUCKET_BOUNDS.map(|bound| bound.as_secs_f64());
    statistics.set_item("running", list(py, &snapshot.running, request)?)?;
    statistics.set_item("queue", queues)?;
    statistics.set_item("commands", commands)?;
    statistics.set_item("histogram_bounds_seconds", bounds)?;
    statistics.set_item("top_minions", list(py, &snapshot.top_consumers, consumer)?)?;
    statistics.set_item("slowest", list(py, &snapshot.ended, ended)?)
}

fn list<'py, T>(
    py: Python<'py>,
    items: &[T],
    convert: fn(Python<'py>, &T) -> PyResult<Dict<'py>>,
) -> PyResult<Vec<Dict<'py>>> {
    items.iter().map(|item| convert(py, item)).collect()
}

fn sender<'py>(
    py: Python<'py>,
    minion: Option<&str>,
    address: Option<IpAddr>,
) -> PyResult<Dict<'py>> {
    let dict = PyDict::new(py);
    dict.set_item("minion", minion)?;
    dict.set_item("address", address.as_ref().map(IpAddr::to_string))?;
    Ok(dict)
}

fn request<'py>(py: Python<'py>, request: &Request) -> PyResult<Dict<'py>> {
    let dict = sender(py, request.minion.as_deref(), request.address)?;
    dict.set_item("pid", request.pid)?;
    dict.set_item("command", request.command.name())?;
    dict.set_item("seconds", request.ran.as_secs_f64())?;
    dict.set_item("wait_seconds", request.waited.as_secs_f64())?;
    dict.set_item("steps", Vec::<Dict<'py>>::new())?;
    Ok(dict)
}

fn ended<'py>(py: Python<'py>, ended: &Ended) -> PyResult<Dict<'py>> {
    let dict = request(py, &ended.request)?;
    dict.set_item("failed", ended.has_failed)?;
    let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
    dict.set_item(
        "ended",
        now.saturating_sub(ended.at.elapsed()).as_secs_f64(),
    )?;
    Ok(dict)
}

fn consumer<'py>(py: Python<'py>, consumer: &Consumer) -> PyResult<Dict<'py>> {
    let dict = match &consumer.source {
        Source::Minion(id) => sender(py, Some(id), None),
        Source::Address(address) => sender(py, None, *address),
    }?;
    dict.set_item("worker_seconds", consumer.time.as_secs_f64())?;
    dict.set_item("requests", consumer.requests)?;
    dict.set_item("command", consumer.command.name())?;
    Ok(dict)
}

fn distribution<'py>(py: Python<'py>, distribution: &Distribution) -> PyResult<Dict<'py>> {
    let dict = PyDict::new(py);
    for (index, key) in ["p50", "p90", "p99", "max"].into_iter().enumerate() {
        let percentile = distribution.percentiles.map(|all| all[index]);
        dict.set_item(key, percentile.as_ref().map(Duration::as_secs_f64))?;
    }
    dict.set_item("sum", distribution.sum.as_secs_f64())?;
    dict.set_item("buckets", distribution.buckets)?;
    Ok(dict)
}
