//! One comment for each cluster, kept current.

use std::cmp::Reverse;

use keelwatch_http::Error;

use crate::{Forge, Marker};

const MAX_ROUNDS: u32 = 6;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Posted {
    Created,
    Updated,
    Unchanged,
    /// The comment already shows a newer run.
    Superseded,
}

/// `body` starts with `marker`.
pub async fn keep_current(
    forge: &Forge,
    pull: u64,
    author: &str,
    marker: &Marker,
    body: &str,
) -> Result<Posted, Error> {
    let mut is_created = false;
    // Every POST is followed by a fresh list. That shows whether one whose answer was lost took effect,
    // and whether another run posted at the same moment.
    for round in 1..=MAX_ROUNDS {
        let own = own_comments(forge, pull, author, marker).await?;
        let Some(((id, shown), duplicates)) = own.split_first() else {
            if is_created && forge.http.back_off(round).await {
                continue;
            } else if is_created {
                return Err(Error::Unexpected(format!(
                    "the comment was posted, but the forge lists none by {author}"
                )));
            }
            match forge.create_comment(pull, body).await {
                Ok(()) => is_created = true,
                Err(error) if error.is_transient() && forge.http.back_off(round).await => {}
                Err(error) => return Err(error),
            }
            continue;
        };
        for (duplicate, _) in duplicates {
            forge.delete_comment(pull, *duplicate).await?;
        }
        if shown.as_of > marker.as_of {
            return Ok(Posted::Superseded);
        } else if shown.fingerprint == marker.fingerprint {
            return Ok(if round > 1 { Posted::Created } else { Posted::Unchanged });
        }
        match forge.edit_comment(pull, *id, body).await {
            Err(error) if error.is_status(404) => {}
            other => return other.map(|()| Posted::Updated),
        }
    }
    Err(Error::Unexpected("the comment was deleted each time that keelwatch posted it".to_owned()))
}

/// The comment to keep comes first. Concurrent runs sort the same way, so they agree on it.
async fn own_comments(
    forge: &Forge,
    pull: u64,
    author: &str,
    marker: &Marker,
) -> Result<Vec<(u64, Marker)>, Error> {
    let comments = forge.comments(pull).await?;
    let by_us = comments.iter().filter(|comment| comment.user.as_ref().is_some_and(|user| user.is(author)));
    let mut own: Vec<_> =
        by_us.filter_map(|comment| Some((comment.id, Marker::of(comment.body.as_ref()?)?))).collect();
    own.retain(|(_, shown)| shown.cluster == marker.cluster);
    own.sort_by_key(|(id, shown)| (Reverse(shown.as_of.clone()), *id));
    own.dedup();
    Ok(own)
}
