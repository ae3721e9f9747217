//! Reading what a certificate request asks for.

use x509_parser::prelude::{FromDer, ParsedExtension, X509CertificationRequest};

use crate::certificate::{san, texts};
use crate::{Error, San};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SigningRequest {
    pub common_names: Vec<String>,
    pub organizations: Vec<String>,
    pub sans: Vec<San>,
}

impl SigningRequest {
    /// Refuses one that asks for any extension but host names and addresses, so that nothing is signed unread.
    pub fn from_pem(pem: impl AsRef<[u8]>) -> Result<Self, Error> {
        let block = pem::parse(pem).map_err(|_| Error::SigningRequest)?;
        let Ok(([], request)) = X509CertificationRequest::from_der(block.contents()) else {
            return Err(Error::SigningRequest);
        };
        request.verify_signature().map_err(|_| Error::SigningRequest)?;
        let info = &request.certification_request_info;
        // Signers merge every attribute, and the parser shows only the first.
        if info.attributes().len() > 1 {
            return Err(Error::OtherExtension);
        }
        let mut sans = Vec::new();
        for extension in request.requested_extensions().into_iter().flatten() {
            let ParsedExtension::SubjectAlternativeName(names) = extension else { return Err(Error::OtherExtension) };
            for name in &names.general_names {
                sans.push(san(name).ok_or(Error::OtherExtension)?);
            }
        }
        let subject = &info.subject;
        Ok(Self {
            common_names: texts(subject.iter_common_name()),
            organizations: texts(subject.iter_organization()),
            sans,
        })
    }
}
