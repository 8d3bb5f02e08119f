//! Names for API objects and collections. kube's resource types supply the paths.

use std::fmt;

use kube::{
    Resource,
    core::{ApiResource, ClusterResourceScope, DynamicObject, GroupVersionKind, NamespaceResourceScope},
};
use url::form_urlencoded::Serializer;

/// The objects of one kind, optionally narrowed by selectors.
#[derive(Debug, Clone)]
pub struct Collection {
    kind: String,
    pub(crate) path: String,
    field_selector: Option<String>,
    label_selector: Option<String>,
}

/// One object, or one of its subresources.
#[derive(Debug, Clone)]
pub struct ObjectRef {
    pub(crate) path: String,
}

impl Collection {
    /// Every object of the kind, in all namespaces.
    pub fn all<K: Resource<DynamicType = ()>>() -> Self {
        Self::new(&K::kind(&()), K::url_path(&(), None))
    }

    pub fn namespaced<K: Resource<DynamicType = (), Scope = NamespaceResourceScope>>(
        namespace: &str,
    ) -> Self {
        Self::new(&K::kind(&()), K::url_path(&(), Some(namespace)))
    }

    /// `None` means all namespaces.
    pub fn within<K: Resource<DynamicType = (), Scope = NamespaceResourceScope>>(
        namespace: Option<&str>,
    ) -> Self {
        namespace.map_or_else(Self::all::<K>, Self::namespaced::<K>)
    }

    /// A kind that a CRD defines. `None` means all namespaces.
    pub fn custom(group: &str, version: &str, kind: &str, namespace: Option<&str>) -> Self {
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind));
        Self::new(kind, DynamicObject::url_path(&resource, namespace))
    }

    pub fn with_labels<'a>(self, selector: impl Into<Option<&'a str>>) -> Self {
        Self { label_selector: selector.into().map(str::to_owned), ..self }
    }

    pub fn with_fields(self, selector: &str) -> Self {
        Self { field_selector: Some(selector.to_owned()), ..self }
    }

    /// RBAC allows this list to a user who may see only that name.
    pub fn with_name(self, name: &str) -> Self {
        self.with_fields(&format!("metadata.name={name}"))
    }

    pub fn kind(&self) -> &str {
        &self.kind
    }

    pub fn object(&self, name: &str) -> ObjectRef {
        ObjectRef { path: format!("{}/{name}", self.path) }
    }

    /// Parameters with an empty value are left out.
    pub(crate) fn url(&self, parameters: &[(&str, &str)]) -> String {
        let mut query = Serializer::new(String::new());
        query.extend_pairs(self.field_selector.iter().map(|selector| ("fieldSelector", selector)));
        query.extend_pairs(parameters.iter().filter(|(_, value)| !value.is_empty()));
        query.extend_pairs(self.label_selector.iter().map(|selector| ("labelSelector", selector)));
        format!("{}?{}", self.path, query.finish())
    }

    fn new(kind: &str, path: String) -> Self {
        Self { kind: kind.to_owned(), path, field_selector: None, label_selector: None }
    }
}

impl ObjectRef {
    pub fn cluster_scoped<K: Resource<DynamicType = (), Scope = ClusterResourceScope>>(name: &str) -> Self {
        Collection::all::<K>().object(name)
    }

    pub fn namespaced<K: Resource<DynamicType = (), Scope = NamespaceResourceScope>>(
        namespace: &str,
        name: &str,
    ) -> Self {
        Collection::namespaced::<K>(namespace).object(name)
    }

    pub fn subresource(&self, name: &str) -> Self {
        Self { path: format!("{}/{name}", self.path) }
    }
}

impl fmt::Display for Collection {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.path)
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::{apps::v1::Deployment, core::v1::Node};

    use super::*;

    #[test]
    fn paths_and_selectors_are_what_the_api_server_expects() {
        let deployments = Collection::namespaced::<Deployment>("shop").with_name("web").with_labels("a=b,c");
        assert_eq!(
            deployments.url(&[("limit", "5"), ("continue", "")]),
            "/apis/apps/v1/namespaces/shop/deployments?fieldSelector=metadata.name%3Dweb&limit=5&labelSelector=a%3Db%2Cc"
        );
        assert_eq!(
            ObjectRef::cluster_scoped::<Node>("w1").subresource("status").path,
            "/api/v1/nodes/w1/status"
        );
        assert_eq!(
            Collection::custom("cert-manager.io", "v1", "ClusterIssuer", None).path,
            "/apis/cert-manager.io/v1/clusterissuers"
        );
    }
}
